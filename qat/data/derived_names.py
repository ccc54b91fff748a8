"""Groups the augmented copies of an image by the file names that augmentation tools and file managers write.

A marker is the part of a name that such a tool adds. A number alone, as in `image (2).jpg`, is not a marker.
Images of different classes are never grouped. An image's source is the dataset that it comes from.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.imaging.preprocessing import IMAGE_SUFFIXES
from qat.data.duplicates import label_components

EXTENSION = "(?:" + "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES) + ")"
COPY_WORD = "(?:copy|kopie|copie|copia|cópia|kopia|копия|副本|拷贝|コピー|복사본)"
FLIP = r"(?:[hv]_?flip|flip(?:ped)?[_-]?(?:lr|tb|ud|[hvxy]|horizontal|vertical)|flipped|mirrored)"
# Words that name an augmentation, including the misspelling "hight".
TRANSFORM = (
    "(?:aug|augment|augmented|augmentation|copy|flip|flipped|mirror|rot|rotate|rotated|rotation|crop|cropped|zoom|"
    "zoomed|shear|sheared|shift|shifted|scaled|resized|blur|blurred|noise|noisy|bright|brightness|dark|contrast|"
    "gamma|gray|grey|grayscale|sharpened|edited|change|hight|lower)"
)

ROBOFLOW = re.compile(rf"(.+?)(?:[_.]{EXTENSION})?(?:\.rf\.[0-9a-z]+|[_-]rf[_-][0-9a-f]{{32}})")
AUGMENTOR = re.compile(rf".*?_original_(.+)\.{EXTENSION}_[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}")
# Each pattern matches a whole case-folded stem, and captures the stem that it was derived from.
DERIVED_PATTERNS = (
    ROBOFLOW,
    AUGMENTOR,
    # The "New Plant Diseases" dataset, and common scripts.
    re.compile(r"(.+)_(?:new)?\d{1,3}deg(?:flip(?:lr|tb))?"),
    re.compile(r"(.+)_new(?:pixel\d+|[rgb]{3})"),
    re.compile(rf"(.+)[_-]{FLIP}"),
    # A stem without a digit may be a class name with a counter, as in cat_aug_17 or black_rot90.
    re.compile(r"(.*\d.*)[_-](?:aug(?:mented)?[_-]?\d{0,3}|rot(?:90|180|270)|rotated?[_-]?-?\d{1,3})"),
    # Windows, macOS, GNOME and Google Drive.
    re.compile(rf"(.+) - {COPY_WORD}(?: ?\(\d+\))?"),
    re.compile(rf"(.*[^ -]) {COPY_WORD}"),
    re.compile(rf"(.*\d.*) {COPY_WORD} \d+"),
    re.compile(rf"(.+) \((?:another |\d+(?:st|nd|rd|th) )?{COPY_WORD}(?: \d+)?\)"),
    re.compile(r"copy (?:\(\d+\) )?of (.+)"),
)
# The words in these patterns also occur in ordinary names, so they mark a copy only if the original is in the dataset.
AMBIGUOUS_PATTERNS = (
    re.compile(rf"(.+?)(?:\.{EXTENSION})?[ _-]{TRANSFORM}(?:[ _-]?-?\d+(?:\.\d+)?)?"),
    re.compile(rf"(?:{TRANSFORM}|{FLIP})[_-](.+)"),
    re.compile(rf"{TRANSFORM}[_-]?\d+[_-](.+)"),
)
# Keras's `save_to_dir` writes PREFIX_INDEX_RANDOM. RANDOM is uniform below one of KERAS_RANDOM_LIMITS.
KERAS = re.compile(rf"(.*?)(?:\.{EXTENSION})?_(0|[1-9]\d{{0,5}})_(0|[1-9]\d{{0,6}})")
KERAS_RANDOM_LIMITS = (10**4, 10**7)
# The significance level of the Kolmogorov-Smirnov test for that uniform distribution.
MIN_UNIFORMITY_P_VALUE = 1e-4
# If more than this many Roboflow names share an original stem, they are assumed to come from distinct images that had
# the same name, such as image.jpg.
MAX_ROBOFLOW_VERSIONS = 50
# This stricter limit applies if those names include every image of the class.
MAX_WHOLE_CLASS_VERSIONS = 10
# Keras names are ignored if they give fewer groups than this, because train, val and test each need a group.
MIN_KERAS_ORIGIN_COUNT = 3


def group_derived_images(images: Sequence[ImageRecord]) -> list[int]:
    """Return a group ID for each image. An original and the copies that are named after it have the same ID."""
    indices_by_label = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_label[image.label].append(index)
    pairs = (
        (indices[first], indices[second])
        for indices in indices_by_label.values()
        for first, second in _find_pairs([images[index] for index in indices])
    )
    return label_components(len(images), pairs)


def _find_pairs(images: Sequence[ImageRecord]) -> Iterator[tuple[int, int]]:
    """Yield index pairs among the images of one class: a copy and its original, or two copies of a missing original."""
    stems = [image.path.stem.casefold() for image in images]
    indices_by_stem = defaultdict(list)
    for index, stem in enumerate(stems):
        indices_by_stem[_normalize_stem(stem)].append(index)
    keras_stems = _find_keras_stems(images, stems)
    copies_by_origin = defaultdict(list)
    for index, (image, stem) in enumerate(zip(images, stems, strict=True)):
        ancestors = keras_stems.get(index) or list(_strip_markers(stem))
        possible_originals = {*ancestors, *_strip_ambiguous_markers(ancestors[-1] if ancestors else stem)}
        originals = [other for name in possible_originals for other in indices_by_stem.get(_normalize_stem(name), ())]
        if originals := [other for other in originals if other != index]:
            yield from ((index, other) for other in _select_nearest(image, images, originals))
        elif ancestors and (origin := _normalize_stem(ancestors[-1])):
            copies_by_origin[image.source, origin].append(index)
    keras_origin_counts = Counter(
        source for (source, _), copies in copies_by_origin.items() if copies[0] in keras_stems
    )
    for (source, _), (first, *others) in copies_by_origin.items():
        is_whole_class = len(others) + 1 == len(images)
        if ROBOFLOW.fullmatch(stems[first]):
            is_shared_name = len(others) >= (MAX_WHOLE_CLASS_VERSIONS if is_whole_class else MAX_ROBOFLOW_VERSIONS)
        elif first in keras_stems:
            # A loop that passes Keras one image at a time writes index 0 for all of them.
            is_shared_name = keras_origin_counts[source] < MIN_KERAS_ORIGIN_COUNT
        else:
            is_shared_name = is_whole_class and not AUGMENTOR.fullmatch(stems[first])
        if not is_shared_name:
            yield from ((first, other) for other in others)


def _strip_markers(stem: str) -> Iterator[str]:
    """Yield `stem` without its outermost marker, then without the next one, and so on."""
    while match := next(filter(None, (pattern.fullmatch(stem) for pattern in DERIVED_PATTERNS)), None):
        stem = match[1]
        yield stem


def _strip_ambiguous_markers(stem: str) -> set[str]:
    """Return every stem that results from removing one or more of AMBIGUOUS_PATTERNS' markers from `stem`."""
    stripped_stems, pending = set[str](), {stem}
    while pending:
        matches = (pattern.fullmatch(name) for name in pending for pattern in AMBIGUOUS_PATTERNS)
        pending = {match[1] for match in matches if match} - stripped_stems
        stripped_stems |= pending
    return stripped_stems


def _find_keras_stems(images: Sequence[ImageRecord], stems: Sequence[str]) -> dict[int, list[str]]:
    """Return, by image index, the possible original stems of each name that Keras wrote.

    A source's names count as Keras names only if their RANDOM parts are uniformly distributed.
    That test rejects names that end in a counter.
    """
    matches_by_source = defaultdict[str, dict[int, re.Match[str]]](dict)
    for index, stem in enumerate(stems):
        if match := KERAS.fullmatch(stem):
            matches_by_source[images[index].source][index] = match
    return {
        # If the name's INDEX is 0, its PREFIX is often the original's name.
        index: [*([match[1]] if match[2] == "0" else []), f"{match[1]} keras index {match[2]}"]
        for matches in matches_by_source.values()
        if _is_uniform([int(match[3]) for match in matches.values()])
        for index, match in matches.items()
    }


def _is_uniform(numbers: Sequence[int]) -> bool:
    from scipy.stats import kstest  # Slow to import.

    p_values = (kstest(numbers, "uniform", args=(0, limit)).pvalue for limit in KERAS_RANDOM_LIMITS)
    return len(numbers) > 1 and max(p_values) > MIN_UNIFORMITY_P_VALUE


def _select_nearest(copy: ImageRecord, images: Sequence[ImageRecord], candidates: Sequence[int]) -> list[int]:
    """Return the `candidates` that best match the source, split and directory of `copy`. File names can repeat."""

    def rank_location(image: ImageRecord) -> tuple[bool, bool, bool]:
        return image.source == copy.source, image.split == copy.split, image.path.parent == copy.path.parent

    best_rank = max(rank_location(images[index]) for index in candidates)
    return [index for index in candidates if rank_location(images[index]) == best_rank]


def _normalize_stem(stem: str) -> str:
    """Return `stem` with each run of spaces and punctuation replaced by a hyphen, as Roboflow does."""
    return re.sub(r"[\W_]+", "-", stem).strip("-")
