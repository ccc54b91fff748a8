"""Loading a training run from an earlier release, whose settings have no `input_layout` (NCHW or NHWC) key."""

import pytest
import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.storage.files import read_record, write_record
from qat.export.float_onnx import export_float_onnx
from qat.layers import Conv, InputAdapter
from qat.models.stored_runs import load_recipe
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.weights import save_tensors
from qat.training.float_training import load_float_network
from tests.support.custom_modules import SIZE, Classifier, PatchClassifier, register_module
from tests.support.export_checks import make_random_images


def make_channels_last_module(class_count):
    return nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(2 * SIZE**2, class_count))


def make_qat_layers_module(class_count):
    return nn.Sequential(Conv(3, 2), nn.Flatten(), nn.Linear(2 * SIZE**2, class_count))


def store_run(directory, recipe, network):
    """Write the files of a run that has no `input_layout` key."""
    run = RunDirectory(directory)
    run.write_settings(RunSettings(recipe, (), None, {}))
    record = read_record(run.settings_file)
    del record["recipe"]["input_layout"]
    write_record(run.settings_file, record)
    save_tensors(run.float_weights, network.state_dict(), {"labels": list("abc")})
    run.float_onnx.write_bytes(export_float_onnx(network, InputSpec.square(SIZE)))
    return run


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("factory", [make_channels_last_module, make_qat_layers_module, PatchClassifier, Classifier])
def test_stored_run_reproduces_its_original_logits(factory, is_finished, monkeypatch, tmp_path):
    # Earlier releases wrapped only NCHW modules in an InputAdapter.
    network = (InputAdapter(factory(3), True, None) if factory is Classifier else factory(3)).eval()
    run, images = store_run(tmp_path, register_module(monkeypatch, factory), network), make_random_images(SIZE)
    if not is_finished:
        run.float_onnx.unlink()
    torch.testing.assert_close(load_float_network(run)(images), network(images))


def test_stored_run_opens_after_its_module_is_converted_to_nchw_input(monkeypatch, tmp_path):
    class UpgradedClassifier(PatchClassifier):
        def forward(self, images):
            return super().forward(images.permute(0, 2, 3, 1))

    network, images = PatchClassifier(3), make_random_images(SIZE)
    run = store_run(tmp_path, register_module(monkeypatch, UpgradedClassifier), network)
    assert load_recipe(run).input_layout is None
    torch.testing.assert_close(load_float_network(run)(images), network(images))
