import itertools
import os
import subprocess
import sys

import pytest

from firmware_gen.utils.threads import THREAD_COUNT, map_in_threads


def test_results_are_ordered_and_input_is_consumed_lazily():
    items = itertools.count()
    assert list(itertools.islice(map_in_threads(str, items), 50)) == [str(number) for number in range(50)]
    assert next(items) <= 50 + 2 * THREAD_COUNT


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="requires CPU affinity")
def test_thread_count_respects_affinity():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from firmware_gen.utils.threads import THREAD_COUNT; print(THREAD_COUNT)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"
