"""The steps of `qat predict`. Images are streamed, so memory does not grow with the size of a directory tree."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from firmware_gen.datasets.directories import walk_files, walk_images
from firmware_gen.datasets.scan_result import SkipReason
from firmware_gen.deployment import IntegerModelRunner
from firmware_gen.imaging.preprocessing import Pixels, is_image_name
from firmware_gen.model.model import Model
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from firmware_gen.utils.threads import map_in_threads
from qat.evaluation.labelled import Labelled


def predict_images(
    model: Model, paths: Sequence[Path], on_unreadable: Callable[[Path], object] | None
) -> Iterator[Labelled]:
    """Validate `paths`, and return an iterator that classifies each file in it, and each image under its directories.

    An unreadable file that `paths` names raises an `InputError`. One that is found in a directory is reported, passed
    to `on_unreadable`, and skipped.
    """
    # Otherwise, a model that takes no images would be reported as one unreadable file per image.
    model.require_pixel_input()
    runner = IntegerModelRunner(model, sum(_count_images(path) if path.is_dir() else 1 for path in paths))
    return _stream_predictions(runner, paths, on_unreadable)


def _stream_predictions(
    runner: IntegerModelRunner, paths: Sequence[Path], on_unreadable: Callable[[Path], object] | None
) -> Iterator[Labelled]:
    model = runner.model
    class_names = model.labels or [f"class {index}" for index in range(model.postprocessor.class_count)]
    named_paths = set(paths)

    def load_image(path: Path) -> tuple[Path, Pixels | InputError]:
        try:
            return path, model.load_image(path)
        except InputError as error:
            if path in named_paths:
                raise
            return path, error

    image_paths = (image_path for path in paths for image_path in (walk_images(path) if path.is_dir() else [path]))
    for path, result in map_in_threads(load_image, image_paths):
        if isinstance(result, InputError):
            print_status(f"Skipped: {result}")
            if on_unreadable:
                on_unreadable(path)
        else:
            yield _classify_image(runner, class_names, path, result)


def _count_images(directory: Path) -> int:
    """Return the number of images under `directory`, and report the other files. Reject a directory without images."""
    image_count, other_count, other_path = 0, 0, None
    for path in walk_files(directory):
        if is_image_name(path.name):
            image_count += 1
        else:
            other_count, other_path = other_count + 1, other_path or path
    if other_count:
        print_status(SkipReason.OTHER_KIND.format_summary(other_count, other_path))
    if not image_count:
        raise InputError(f"{directory} contains no images.")
    return image_count


def _classify_image(runner: IntegerModelRunner, class_names: Sequence[str], path: Path, pixels: Pixels) -> Labelled:
    model = runner.model
    outputs = model.split_outputs(runner.run(model.encode_pixels(pixels)))
    prediction = model.postprocessor.predict_class(outputs)
    probabilities = model.postprocessor.compute_probabilities(outputs[0]).tolist()
    # The predicted class comes first, even if another class has the same probability.
    ranking = sorted(range(len(class_names)), key=lambda index: (index != prediction.index, -probabilities[index]))
    return Labelled(
        path,
        class_names[prediction.index],
        {class_names[index]: probabilities[index] for index in ranking},
        prediction.probability,
        prediction.is_in_distribution,
        prediction.is_accepted,
    )
