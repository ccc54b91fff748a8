"""Lets the pytest plugin observe the result of each verification. Importing this module loads no dependency."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firmware_gen.harness.checks import Verdict

_active_collections: dict[object, list[Verdict]] = {}


@contextmanager
def collect_verdicts() -> Iterator[list[Verdict]]:
    """Yield a list that receives every `Verdict` that is published, by any thread, until the context exits."""
    key = object()
    try:
        yield _active_collections.setdefault(key, [])
    finally:
        del _active_collections[key]


def publish_verdict(verdict: Verdict) -> None:
    for verdicts in list(_active_collections.values()):
        verdicts.append(verdict)
