import pytest

from firmware_gen.reference.interpreter import require_runnable
from firmware_gen.reference.registry import KERNELS
from firmware_gen.utils.errors import InputError
from tests.support.small_models import build_small_graph


def test_convolution_with_inconsistent_shapes_is_rejected_before_it_runs(monkeypatch):
    monkeypatch.setitem(KERNELS, "CONV_2D", lambda *_arguments: pytest.fail("the convolution was run"))
    graph = build_small_graph(shape=(1, 4, 4, 1))
    graph.input.shape = 1, 4, 2**20, 1
    with pytest.raises(InputError, match=r"CONV_2D.*produces shape.*not the declared"):
        require_runnable(graph)
