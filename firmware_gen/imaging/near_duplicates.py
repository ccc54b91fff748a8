"""Finds resized and re-encoded copies of an image from its perceptual hash.

A hash holds a digest of the exact pixels, a color thumbnail and a luma thumbnail. A k-d tree search returns candidate
pairs, and a comparison of their thumbnails accepts or rejects each pair. The tolerances use these terms:

- Contrast is the RMS of the zero-mean luma.
- Detail is the RMS of the luma after subtracting a polynomial model of the illumination.
- The comparison neighbor of a query image is its RATIO_TEST_RANK-th nearest candidate.
- The ratio test accepts a match only if it is several times nearer to the query than the comparison neighbor is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from firmware_gen.imaging.image_hash import (
    COLOR_SIZE,
    IMAGE_HASH_BYTES,
    LUMA_SIZE,
    get_digest,
    unpack_color,
    unpack_luma,
)
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.threads import THREAD_COUNT

if TYPE_CHECKING:
    from scipy.spatial import KDTree


@dataclass(frozen=True)
class MatchParameters:
    """The parameters that depend on the thumbnail's size. Differences are in gray levels."""

    # The thumbnail's width and height, in pixels.
    size: int
    # The degree of the polynomial that models the illumination.
    illumination_degree: int
    # An image with less detail is matched by its digest only.
    min_detail: float
    # The upper bound of the RMS difference, as a fraction of the detail.
    max_relative_error: float
    # The upper bound of the difference between corresponding values of the color thumbnails.
    max_color_difference: int
    # The ratio test fails if the comparison neighbor is within this distance, where rounding error dominates.
    min_neighbor_distance: float


LUMA_MATCH_PARAMETERS = MatchParameters(
    size=LUMA_SIZE,
    illumination_degree=4,
    min_detail=0.05,
    max_relative_error=0.45,
    max_color_difference=12,
    min_neighbor_distance=0,
)
# For hashes that earlier releases stored, which have no luma thumbnail.
COLOR_MATCH_PARAMETERS = MatchParameters(
    size=COLOR_SIZE,
    illumination_degree=1,
    min_detail=2.0,
    max_relative_error=0.2,
    max_color_difference=5,
    min_neighbor_distance=1.6,
)

# The allowed RMS error of a copy is the sum of three terms: a constant for compression, a fraction of the detail for
# resampling, and a fraction of the contrast for the thumbnail's quantization.
COMPRESSION_ERROR, RESAMPLING_ERROR, QUANTIZATION_ERROR = 0.4, 0.16, 0.006
# A copy's error is spread over the image, or lies along edges that both images have. A pixel shows a real difference,
# such as a defect, if its error exceeds all of these: MAX_PEAK_ERROR (less in an image with little detail), a multiple
# of the RMS error, and a fraction of the local luma range.
MAX_PEAK_ERROR, MAX_PEAK_TO_RMS, MAX_PEAK_TO_EDGE = 4.0, 6.0, 0.15
# The color difference that is accepted for an image with no detail. The tolerance increases with the detail.
MIN_COLOR_TOLERANCE = 2.5
# A match must be MIN_RATIO times nearer to the query than the comparison neighbor is.
RATIO_TEST_RANK, MIN_RATIO = 8, 2.0
# SAME_SCENE_MIN_RATIO replaces MIN_RATIO if the comparison neighbor's distance is below SAME_SCENE_DISTANCE times the
# contrast. That is typical of images from a fixed camera.
SAME_SCENE_DISTANCE, SAME_SCENE_MIN_RATIO = 0.2, 5.0
# Two frames of an object that moved slightly differ as much as a badly resampled copy does. If the comparison
# neighbor's distance is below SHIFTED_SCENE_DISTANCE times the contrast, the query is assumed to be such a frame, and
# the stricter ALIGNED_RESAMPLING_ERROR replaces RESAMPLING_ERROR.
SHIFTED_SCENE_DISTANCE, ALIGNED_RESAMPLING_ERROR = 0.6, 0.02
# A burst is a small set of frames of one detailed scene. Within one dataset, bursts are exempt from the ratio test.
# A burst has at most MAX_BURST_SIZE frames, and at most MAX_BURST_FRACTION of the dataset's images.
MIN_BURST_DETAIL, MAX_BURST_SIZE, MAX_BURST_FRACTION = 4.0, 100, 0.25
# A key of the k-d tree is a thumbnail's polynomial coefficients up to INDEX_DEGREE, scaled to unit contrast. A query
# returns at most CANDIDATE_COUNT neighbors within SEARCH_RADIUS. The search is approximate, with eps=SEARCH_EPSILON.
INDEX_DEGREE, CANDIDATE_COUNT, SEARCH_RADIUS, SEARCH_EPSILON = 5, 16, 0.5, 4.0
QUERY_BATCH_SIZE = 1024


def find_originals(image_hashes: Sequence[bytes], stored_hashes: Sequence[bytes]) -> list[int | None]:
    """For each hash, return the index of its match in `stored_hashes`, or None. Identical images take precedence."""
    index_by_digest = _index_digests(stored_hashes)
    originals = [index_by_digest.get(get_digest(image_hash)) for image_hash in image_hashes]
    query_indices = [index for index, original in enumerate(originals) if original is None]
    for query, stored_index in find_similar_pairs([image_hashes[index] for index in query_indices], stored_hashes):
        if originals[query_indices[query]] is None:
            originals[query_indices[query]] = stored_index
    return originals


def find_similar_pairs(image_hashes: Sequence[bytes], stored_hashes: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """Yield (index in `image_hashes`, index in `stored_hashes`) for every match of thumbnails, the best ones first."""
    distinct_indices = _index_digests(stored_hashes).values()
    for parameters in (LUMA_MATCH_PARAMETERS, COLOR_MATCH_PARAMETERS):
        stored_indices = [
            index
            for index in distinct_indices
            if (len(stored_hashes[index]) == IMAGE_HASH_BYTES) == (parameters is LUMA_MATCH_PARAMETERS)
        ]
        references = [stored_hashes[index] for index in stored_indices]
        for query, reference in _find_matches(image_hashes, references, parameters):
            yield query, stored_indices[reference]


def find_duplicate_pairs(image_hashes: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices of duplicates. Each connected component of the pairs is one set of duplicates."""
    index_by_digest = _index_digests(image_hashes)
    for index, image_hash in enumerate(image_hashes):
        if (first_index := index_by_digest[get_digest(image_hash)]) != index:
            yield first_index, index
    indices = list(index_by_digest.values())
    distinct_hashes = [image_hashes[index] for index in indices]
    for query, reference in _find_matches(distinct_hashes, distinct_hashes, LUMA_MATCH_PARAMETERS):
        yield indices[query], indices[reference]


def _index_digests(image_hashes: Sequence[bytes]) -> dict[bytes, int]:
    index_by_digest: dict[bytes, int] = {}
    for index, image_hash in enumerate(image_hashes):
        index_by_digest.setdefault(get_digest(image_hash), index)
    return index_by_digest


class _Features:
    """The thumbnails, statistics and k-d tree keys of `image_hashes`, as arrays with one row per image."""

    def __init__(self, image_hashes: Sequence[bytes], parameters: MatchParameters) -> None:
        self.color = unpack_color(image_hashes)
        self.luma = unpack_luma(image_hashes, parameters.size)
        self.contrast = _compute_rms(self.luma)
        self.detail = _compute_rms(_subtract_illumination(self.luma, parameters))
        basis = _build_polynomial_basis(parameters.size, min(INDEX_DEGREE, parameters.size - 1))
        self.index_keys = self.luma @ basis[:, 1:] / (parameters.size * self.contrast[:, None] + 1e-6)
        self.usable_indices = np.flatnonzero(self.detail >= parameters.min_detail)


def _find_matches(
    query_hashes: Sequence[bytes], reference_hashes: Sequence[bytes], parameters: MatchParameters
) -> Iterator[tuple[int, int]]:
    """Yield (query index, reference index) pairs. A query's nearest match comes first. No image matches itself."""
    if not query_hashes or not reference_hashes:
        return
    from scipy.spatial import KDTree  # Slow to import.

    references = _Features(reference_hashes, parameters)
    is_self_join = query_hashes is reference_hashes
    queries = references if is_self_join else _Features(query_hashes, parameters)
    tree = KDTree(references.index_keys[references.usable_indices])
    for batch in batched(queries.usable_indices, QUERY_BATCH_SIZE, strict=False):
        query_indices = np.array(batch)
        _, neighbors = tree.query(
            queries.index_keys[query_indices],
            k=CANDIDATE_COUNT,
            eps=SEARCH_EPSILON,
            distance_upper_bound=SEARCH_RADIUS,
            workers=THREAD_COUNT,
        )
        rows, columns = np.nonzero(neighbors < tree.n)
        query, reference = query_indices[rows], references.usable_indices[neighbors[rows, columns]]
        is_match, is_aligned, distance = _compare_pairs(queries, query, references, reference, parameters)
        if is_self_join:
            is_match[query == reference], distance[query == reference] = False, np.inf
        distances = np.full(neighbors.shape, np.inf)
        distances[rows, columns] = distance
        neighbor_distance = np.sort(distances)[rows, RATIO_TEST_RANK - 1]
        is_match &= is_aligned | (neighbor_distance >= SHIFTED_SCENE_DISTANCE * queries.contrast[query])
        is_same_scene = neighbor_distance < SAME_SCENE_DISTANCE * queries.contrast[query]
        min_distance = np.where(is_same_scene, SAME_SCENE_MIN_RATIO, MIN_RATIO) * distance
        is_ambiguous = neighbor_distance <= np.maximum(min_distance, parameters.min_neighbor_distance)
        if is_self_join:
            is_ambiguous &= ~np.isin(
                query, _select_burst_frames(np.unique(query[is_match & is_ambiguous]), queries, tree)
            )
        is_match &= ~is_ambiguous
        order = np.flatnonzero(is_match)[np.argsort(distance[is_match], kind="stable")]
        yield from zip(query[order].tolist(), reference[order].tolist(), strict=True)


def _select_burst_frames(indices: Array, features: _Features, tree: KDTree) -> Array:
    """Return the `indices` of burst frames: detailed images whose scene occurs in few of the images in `tree`."""
    indices = indices[features.detail[indices] >= MIN_BURST_DETAIL]
    rank = 1 + min(MAX_BURST_SIZE, int(MAX_BURST_FRACTION * tree.n))
    distances, _ = tree.query(
        features.index_keys[indices], k=[rank], eps=SEARCH_EPSILON, distance_upper_bound=SAME_SCENE_DISTANCE
    )
    return np.asarray(indices[np.isinf(distances[:, 0])])


def _compare_pairs(
    queries: _Features, query: Array, references: _Features, reference: Array, parameters: MatchParameters
) -> tuple[Array, Array, Array]:
    """Return three arrays with one entry per index pair of `query` and `reference`: is_match, is_aligned and distance.

    A pair is aligned if its error is within the stricter limit that ALIGNED_RESAMPLING_ERROR gives. The distance is the
    RMS luma difference after scaling both images to the same contrast.
    """
    query_luma, reference_luma = queries.luma[query], references.luma[reference]
    query_contrast, reference_contrast = queries.contrast[query], references.contrast[reference]
    detail = np.minimum(queries.detail[query], references.detail[reference])
    difference = query_luma - reference_luma
    error = _compute_rms(difference)
    excess_error = error - QUANTIZATION_ERROR * np.minimum(query_contrast, reference_contrast)
    max_error = np.minimum(COMPRESSION_ERROR + RESAMPLING_ERROR * detail, parameters.max_relative_error * detail)
    is_aligned = excess_error <= COMPRESSION_ERROR + ALIGNED_RESAMPLING_ERROR * detail
    color_difference = np.abs(queries.color[query].astype(np.int16) - references.color[reference]).max((1, 2))
    max_color_difference = np.minimum(MIN_COLOR_TOLERANCE + detail / 2, parameters.max_color_difference)
    is_match = (excess_error <= max_error) & (color_difference <= max_color_difference)
    max_peak = np.maximum(MAX_PEAK_TO_RMS * error, np.minimum(MAX_PEAK_ERROR, 1 + detail / 4))[is_match, None]
    edges = np.minimum(*(_compute_local_range(luma[is_match], parameters) for luma in (query_luma, reference_luma)))
    is_match[is_match] = (np.abs(difference[is_match]) <= np.maximum(max_peak, MAX_PEAK_TO_EDGE * edges)).all(1)
    # Normalize the contrast, so that frames of one scene with different exposures are neighbors in the ratio test.
    distance = _compute_rms(query_luma - reference_luma * (query_contrast / reference_contrast)[:, None])
    return is_match, is_aligned, distance


def _compute_local_range(luma: Array, parameters: MatchParameters) -> Array:
    """Return the maximum minus the minimum of each pixel's 3 x 3 neighborhood."""
    from scipy.ndimage import morphological_gradient  # Slow to import.

    images = luma.reshape(-1, parameters.size, parameters.size)
    return np.asarray(morphological_gradient(images, (1, 3, 3))).reshape(luma.shape)


def _subtract_illumination(luma: Array, parameters: MatchParameters) -> Array:
    basis = _build_polynomial_basis(parameters.size, parameters.illumination_degree)
    return np.asarray(luma - luma @ basis @ basis.T)


@cache
def _build_polynomial_basis(size: int, degree: int) -> NDArray[np.float32]:
    """Return orthonormal columns, the constant first, that span the 2-D polynomials up to `degree`."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j].reshape(2, -1)
    monomials = [x**power * y ** (total - power) for total in range(degree + 1) for power in range(total + 1)]
    return np.linalg.qr(np.stack(monomials, 1)).Q.astype(np.float32)


def _compute_rms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1]))
