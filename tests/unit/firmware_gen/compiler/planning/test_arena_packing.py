"""The vectorized first-fit allocator agrees with a brute-force one."""

from itertools import accumulate, count, product

import numpy as np
import pytest

from firmware_gen.compiler.planning.arena_packing import LiveRange, pack_buffers

ALIGNMENT = 4


def generate_buffer(random):
    """Return one to four contiguous parts with random sizes and live ranges."""
    sizes = random.integers(1, 20, random.integers(1, 5)).tolist()
    uses = np.sort(random.integers(0, 12, (len(sizes), 2))).tolist()
    return [LiveRange(size, *use, end - size) for size, use, end in zip(sizes, uses, accumulate(sizes), strict=True)]


def has_conflict(buffer, offset, other_buffer, other_offset):
    return any(
        max(part.first_use, other.first_use) <= min(part.last_use, other.last_use)
        and -part.size < offset + part.offset - other_offset - other.offset < other.size
        for part, other in product(buffer, other_buffer)
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_buffer_gets_the_lowest_free_aligned_offset(seed):
    random = np.random.default_rng(seed)
    buffers, order = [generate_buffer(random) for _ in range(12)], random.permutation(12).tolist()
    expected = {}
    for index in order:
        expected[index] = next(
            offset
            for offset in count(0, ALIGNMENT)
            if not any(has_conflict(buffers[index], offset, buffers[other], expected[other]) for other in expected)
        )
    arena_bytes, offsets = pack_buffers(buffers, order, ALIGNMENT)
    assert dict(enumerate(offsets)) == expected
    highest_end = max(offset + sum(part.size for part in buffers[index]) for index, offset in expected.items())
    assert 0 <= arena_bytes - highest_end < ALIGNMENT
