"""Splits tensors into tiles, each of which one kernel call processes.

A position is one pixel or token with all of its channels, and a tile is a range of consecutive positions.
"""

from collections.abc import Iterator, Sequence

from firmware_gen.tflite.graph import Shape, Tensor

# The number of positions per GEMM micro-kernel iteration. An oversized tile is split at a multiple of MR.
MR = 4
# Smaller tiles would reload the weights too often.
MIN_TILE_POSITIONS = 2 * MR


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def get_channel_count(tensor: Tensor) -> int:
    """Return the size of the last axis of `tensor`, or 1 for a scalar."""
    return tensor.shape[-1] if tensor.shape else 1


def get_positions_per_row(shape: Shape) -> int:
    """Return the width of a channels-last `shape`, or 1 if its rank is below 3."""
    return shape[-2] if len(shape) >= 3 else 1


def split_into_tiles(
    position_count: int, positions_per_row: int, position_bytes: int, tile_bytes: int
) -> Iterator[tuple[int, int]]:
    """Yield the first position and the position count of each tile of at most about `tile_bytes`.

    The tile length starts at one row, and is doubled or halved to approach `tile_bytes`. Because every layer derives
    its tiles from rows in this way, the tile boundaries of consecutive layers coincide. A kernel call then never
    depends on a tile of which it reads only a small part.
    """
    max_positions = max(tile_bytes // position_bytes, MIN_TILE_POSITIONS)
    tile_length = positions_per_row
    while 2 * tile_length <= max_positions and tile_length < position_count:
        tile_length *= 2
    for start in range(0, position_count, tile_length):
        yield from _bisect_range(start, min(tile_length, position_count - start), max_positions)


def _bisect_range(start: int, count: int, max_count: int) -> Iterator[tuple[int, int]]:
    if count <= max_count:
        yield start, count
    else:
        half = round_up(count, 2 * MR) // 2
        yield from _bisect_range(start, half, max_count)
        yield from _bisect_range(start + half, count - half, max_count)


def split_tensor_into_tiles(tensor: Tensor, tile_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the first position and the position count of each tile of `tensor`."""
    channel_count = get_channel_count(tensor)
    position_bytes = channel_count * tensor.dtype.itemsize
    positions_per_row = get_positions_per_row(tensor.shape)
    return split_into_tiles(tensor.size // channel_count, positions_per_row, position_bytes, tile_bytes)


def split_into_progressions(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """Split two sequences of equal length into segments in which both are non-decreasing arithmetic progressions.

    Yields the start index, the length, the stride of `first` and the stride of `second` for each segment.
    """
    start = 0
    while start < len(first):
        end, strides = start + 1, (0, 0)
        while end < len(first):
            differences = first[end] - first[end - 1], second[end] - second[end - 1]
            if min(differences) < 0 or (end > start + 1 and differences != strides):
                break
            end, strides = end + 1, differences
        yield start, end - start, *strides
        start = end
