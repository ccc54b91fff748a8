"""Shortens the two slowest steps at the end of a training run, for tests that check neither.

The steps are the latency estimates in the report, and the fitting of the out-of-distribution (OOD) head.

The `fast_training` fixture shortens them in the test process. It is automatic for tests in a directory named
`qat`. For a separate process, run this module in place of `qat`: `run_command(FAST_QAT, "train", ...)`.
The shared training run of the `trained_run` fixture is never shortened, so it covers both steps in full.
"""

from pathlib import Path

import pytest

FAST_QAT = __spec__.name


def reduce_final_steps(patch):
    """Skip the report's latency estimate for each board, and fit the OOD head on 64 images of each kind."""
    patch.setattr("firmware_gen.estimation.board_fit.estimate_latency_by_board", lambda *_arguments: {})
    for name in ("MAX_VIEW_COUNT", "MAX_ORIGINAL_COUNT", "SYNTHETIC_OUTLIER_COUNT", "BLANK_IMAGE_COUNT"):
        patch.setattr(f"qat.tasks.classification.ood_fitting.{name}", 64)


@pytest.fixture
def fast_training(monkeypatch):
    reduce_final_steps(monkeypatch)


@pytest.fixture(autouse=True)
def fast_training_for_qat_tests(request):
    if "qat" in request.path.relative_to(Path(__file__).parents[1]).parts:
        request.getfixturevalue("fast_training")


if __name__ == "__main__":
    from qat.cli import main

    reduce_final_steps(pytest.MonkeyPatch())
    main()
