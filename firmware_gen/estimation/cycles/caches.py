"""A cache simulator, used for both cache lines and pages."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class LruCache:
    """A fully associative cache that evicts the least recently used entry."""

    def __init__(self, capacity: int) -> None:
        # A chip without a cache still buffers the last line that it read.
        self._capacity = max(capacity, 1)
        self._entries: OrderedDict[Hashable, None] = OrderedDict()

    def access(self, keys: Iterable[Hashable]) -> list[Hashable]:
        """Access `keys` in order, and return those that miss."""
        entries, missed_keys = self._entries, []
        for key in keys:
            if key in entries:
                entries.move_to_end(key)
            else:
                missed_keys.append(key)
                entries[key] = None
                if len(entries) > self._capacity:
                    entries.popitem(last=False)
        return missed_keys


def get_line_indices(address: int, size: int, line_bytes: int) -> range:
    """Return the indices of the cache lines that hold the `size` bytes at `address`."""
    return range(address // line_bytes, (address + size - 1) // line_bytes + 1)
