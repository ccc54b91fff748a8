"""A parallel map for functions that release the GIL, such as image decoding."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from firmware_gen.utils.cpu_limits import count_usable_cpus

THREAD_COUNT = min(8, count_usable_cpus())


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order. At most two results per thread are buffered, to bound memory."""
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        yield from executor.map(function, items, buffersize=2 * THREAD_COUNT)
