"""Tests which epoch's weights a supervised trainer keeps."""

from types import SimpleNamespace

import pytest
from torch import nn

from qat.runs.recipe import Recipe
from qat.tasks.classification.task import ClassificationTask
from qat.training.phases import create_float_phase
from qat.training.supervised import SupervisedTrainer
from qat.training.trainer import EpochMetrics
from tests.support.training import CPU_CONTEXT


# Setting `patience` enables early stopping, which keeps the best epoch. Otherwise the last epoch is kept, unless
# another one is significantly better for the size of the validation split.
@pytest.mark.parametrize(
    ("val_image_count", "patience", "expected_epoch"), [(50, None, 3), (5000, None, 1), (50, 20, 1)]
)
def test_selected_epoch_depends_on_validation_size_and_early_stopping(val_image_count, patience, expected_epoch):
    recipe = Recipe(epochs=3, patience=patience)
    task = ClassificationTask(
        SimpleNamespace(train=range(100), val=range(val_image_count), backgrounds=None, bit_depth=None), recipe
    )
    trainer = SupervisedTrainer(nn.Linear(2, 2), create_float_phase(recipe, 100), recipe, task, CPU_CONTEXT)
    trainer.history = [EpochMetrics(number, 1.0, 1.0, top1, 0) for number, top1 in enumerate((0.2, 0.8, 0.7, 0.74))]
    assert trainer.select_best_epoch().number == expected_epoch
