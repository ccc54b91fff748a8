"""Checks on a CPU that training steps need no transfer between a GPU and the host, and that they compile."""

import pytest
import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from qat import api
from qat.models.utvaa import AffixBlock, Bottleneck
from qat.training.distillation.student import StudentModel
from qat.training.fixed_scale_fake_quant import apply_fixed_scale_fake_quant
from qat.training.trainer import BaseTrainer
from tests.support.host_sync import forbid_host_synchronization
from tests.support.images import write_images
from tests.support.training import train_until, write_teacher

ALL_AUGMENTATION = {"rand_augment_operations": 2, "erasing": 0.5, "mixup": 0.3, "cutmix": 0.3, "camera": 1}
SETTINGS = {"size": 32, "epochs": 1, "batch_size": 8, "teacher_size": 42, "coarse_activations": True}
for_each_input = pytest.mark.parametrize(
    "input_settings", [{}, {"size": "64x32", "grayscale": True, "resize": "letterbox"}], ids=["square", "letterbox"]
)


@pytest.fixture
def checked_phases(monkeypatch):
    """Make each training step fail if it synchronizes with the host. Collect the names of the checked phases."""
    phase_names, run_step = set(), BaseTrainer.run_step

    def run_checked_step(trainer, *arguments):
        if trainer.phase.name not in phase_names:
            # An unchecked step creates the cached constants and the optimizer state.
            run_step(trainer, *arguments)
            phase_names.add(trainer.phase.name)
        with forbid_host_synchronization():
            return run_step(trainer, *arguments)

    monkeypatch.setattr(BaseTrainer, "run_step", run_checked_step)
    return phase_names


@pytest.mark.parametrize(
    ("teacher_epochs", "last_function", "expected_phases"),
    [(0, "write_results", {"float", "qat"}), (1, "calibrate_quantized_network", {"teacher", "float"})],
)
@for_each_input
def test_training_steps_do_not_synchronize(
    input_settings, teacher_epochs, last_function, expected_phases, checked_phases, tmp_path
):
    images = write_images(tmp_path / "images", count=8)
    settings = SETTINGS | {"teacher": write_teacher(tmp_path / "teacher", "dino"), "teacher_epochs": teacher_epochs}
    settings |= {"backgrounds": images, "augmentation": ALL_AUGMENTATION, "qat_epochs": 1} | input_settings
    train_until(last_function, images, out=tmp_path / "run", **settings)
    assert checked_phases == expected_phases


@pytest.mark.parametrize("cache_teacher", [True, False])
@for_each_input
def test_pretraining_steps_do_not_synchronize(input_settings, cache_teacher, checked_phases, tmp_path):
    settings = SETTINGS | {"teacher": write_teacher(tmp_path / "teacher", "dino"), "cache_teacher": cache_teacher}
    api.pretrain(write_images(tmp_path / "images", count=8), out=tmp_path / "backbone", **settings | input_settings)
    assert checked_phases == {"pretraining"}


def test_student_with_its_hooks_compiles_to_one_graph():
    torch.manual_seed(0)
    network = nn.Sequential(Bottleneck(3, 4, nn.SiLU), AffixBlock(4, 6, 1, nn.SiLU, has_coordinate_attention=False))
    student, images = StudentModel(network, InputSpec.square(4), 5, 5).train(), 20 * torch.randn(2, 4, 4, 3)

    def compute_gradients(module):
        torch.manual_seed(0)
        outputs, features = module(images)
        return torch.autograd.grad(outputs.sum() + sum(map(torch.sum, features)), list(student.parameters()))

    with apply_fixed_scale_fake_quant(student), student.hook.attach():
        expected = compute_gradients(student)
        actual = compute_gradients(torch.compile(student, fullgraph=True, backend="eager"))
    torch.testing.assert_close(actual, expected)
