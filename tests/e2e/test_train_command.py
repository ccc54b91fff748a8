"""Tests `qat train` from its arguments to its run directory."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
from torch import nn

from firmware_gen.datasets.manifest import read_manifest
from firmware_gen.utils.errors import DoesNotFitError, InputError
from qat import api, cli
from qat.runs.directory import RunDirectory
from qat.runs.weights import load_tensors
from tests.support import instrumented_qat
from tests.support.commands import run_command, start_command
from tests.support.fast_training import FAST_QAT
from tests.support.images import write_images
from tests.support.instrumented_qat import PAUSE_MARKER, PAUSE_PHASE_VARIABLE, RANK_WEIGHTS_FILE, run_in_two_processes
from tests.support.training import TINY_MODEL, assert_identical_weights, train_until, train_until_calibration

pytestmark = pytest.mark.usefixtures("fast_training")

TINY_SETTINGS = {"model": TINY_MODEL, "size": 16, "epochs": 1, "qat_epochs": 0}
TINY_OPTIONS = "--model", TINY_MODEL, "--size", 16
# The label of the out-of-distribution (`--unknown`) images. Their color is close to that of a training class.
UNKNOWN_LABEL = "brown"


class GatedNetwork(nn.Module):
    """Gates a feature map with its own mean, so that the whole map of 64 * size**2 bytes must be in RAM."""

    def __init__(self, class_count):
        super().__init__()
        self.convolution, self.classifier = nn.Conv2d(3, 64, 1), nn.Linear(64, class_count)

    def forward(self, images):
        feature_maps = self.convolution(images)
        return self.classifier((feature_maps * feature_maps.mean((2, 3), keepdim=True)).mean((2, 3)))


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), count=30)


def send_signal_during_phase(phase_name, signal_number, arguments, directory):
    """Start `qat` in `directory`, send it `signal_number` in epoch 2 of `phase_name`, and wait for it to exit."""
    marker_path, log_path = directory / PAUSE_MARKER, directory / "interrupted.log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PAUSE_PHASE_VARIABLE, phase_name)
        process = start_command(instrumented_qat.__name__, *arguments, log_path=log_path, cwd=directory)
    try:
        while not marker_path.exists():
            assert process.is_alive(), log_path.read_text()
            time.sleep(0.01)
        os.kill(process.pid, signal_number)
        process.join()
    finally:
        process.kill()
    marker_path.unlink()


def test_run_resumed_after_sigint_and_sigkill_equals_an_uninterrupted_run(image_directory, tmp_path):
    # The paper-cifar10 preset enables most augmentations. Its learning rate and batch size are overridden, because
    # with them the network would learn nothing in 8 epochs.
    # `dropout` is 0 because that setting applies only to built-in networks. TINY_MODEL has its own dropout layer.
    recipe_path = tmp_path / "muon.toml"
    overrides = 'optimizer = "muon"\nlearning_rate = 0.01\nbatch_size = 8\ndropout = 0'
    recipe_path.write_text(f'extends = "paper-cifar10"\n{overrides}')
    options = "--data", image_directory, *TINY_OPTIONS, "--epochs", 8, "--qat-epochs", 3, "--recipe", recipe_path
    expected_run, run = RunDirectory(tmp_path / "uninterrupted"), RunDirectory(tmp_path / "resumed")
    run_command(FAST_QAT, "train", *options, "--out", expected_run.directory)

    resume_arguments = "train", "--model", TINY_MODEL, "--out", run.directory, "--resume"
    for phase_name, signal_number, weights_path in (
        ("float", signal.SIGINT, run.float_weights),
        ("qat", signal.SIGKILL, run.quantized_weights),
    ):
        send_signal_during_phase(phase_name, signal_number, [*resume_arguments, *options], tmp_path)
        assert run.get_checkpoint_path(phase_name).exists()
        assert not weights_path.exists()
    assert "cannot change bits" in run_command("qat", *resume_arguments, "--bits", 4, status=2)
    assert "Resuming after qat epoch" in run_command(FAST_QAT, *resume_arguments)

    assert_identical_weights(load_tensors(run.float_weights)[0], load_tensors(expected_run.float_weights)[0])
    assert_identical_weights(load_tensors(run.quantized_weights)[0], load_tensors(expected_run.quantized_weights)[0])
    assert run.tflite.read_bytes() == expected_run.tflite.read_bytes()
    assert not run.work.exists()


def test_two_processes_end_with_identical_weights_and_quantizers(image_directory, tmp_path):
    options = "--data", image_directory, "--size=32", "--epochs=15", "--qat-epochs=1"
    assert run_in_two_processes("train", *options, cwd=tmp_path).count("in 2 processes") == 1
    assert_identical_weights(*(torch.load(tmp_path / RANK_WEIGHTS_FILE.format(rank)) for rank in range(2)))
    (metrics_path,) = tmp_path.glob("runs/*/metrics.json")
    assert json.loads(metrics_path.read_text())["int8_top1"] > 0.8


def test_finished_run_is_kept_unless_a_valid_request_overwrites_it(trained_run, image_directory, tmp_path):
    run_directory = shutil.copytree(trained_run, tmp_path / "run")
    corrupt_dataset = shutil.copytree(image_directory, tmp_path / "corrupt")
    for name in ("red/one.jpg", "blue/two.png"):
        (corrupt_dataset / name).write_text("not an image")
    with pytest.raises(InputError, match="holds a finished run"):
        api.train(image_directory, out=run_directory, **TINY_SETTINGS)
    with pytest.raises(InputError, match=r"(?s)two.png.*one.jpg"):
        api.train(corrupt_dataset, out=run_directory, overwrite=True, **TINY_SETTINGS)
    with pytest.raises(InputError, match="not a run directory"):
        api.train(image_directory, out=corrupt_dataset, overwrite=True, **TINY_SETTINGS)
    api.train(out=run_directory, resume=True)
    assert (run_directory / "model.tflite").read_bytes() == (trained_run / "model.tflite").read_bytes()


def test_overwrite_keeps_user_files_and_resumes_after_a_failed_report(trained_run, image_directory, tmp_path):
    run = RunDirectory(shutil.copytree(trained_run, tmp_path / "run"))
    nested_user_files = {"work/notes.txt", "digits/3/custom.png"}
    for name in ("notes.txt", *nested_user_files):
        (run.directory / name).parent.mkdir(exist_ok=True)
        (run.directory / name).write_text("user content")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("qat.report.run_report.write_run_report", None)
        api.train(image_directory, out=run.directory, overwrite=True, **TINY_SETTINGS)
    assert not run.is_finished

    assert api.train(out=run.directory, model=TINY_MODEL, resume=True).metrics["labels"] == ["blue", "green", "red"]
    assert run.report.exists()
    assert (run.directory / "notes.txt").read_text() == "user content"
    nested_files = [path for path in run.directory.glob("*/**/*") if path.is_file()]
    assert {path.relative_to(run.directory).as_posix() for path in nested_files} == nested_user_files


def test_no_report_finishes_a_resumed_run_and_eval_writes_the_report_later(image_directory, tmp_path, capsys):
    run = train_until_calibration(image_directory, out=tmp_path / "run", **TINY_SETTINGS | {"qat_epochs": 1})
    options = "--out", str(run.directory), "--model", TINY_MODEL, "--resume", "--no-report"
    cli.app(["train", *options], standalone_mode=False)
    assert f"qat eval {run.directory} --html {run.report}" in capsys.readouterr().out
    assert run.is_finished
    assert not run.report.exists()

    api.evaluate(run.directory, html=run.report)
    assert "Training curves" in run.report.read_text()


def test_unusable_model_exits_with_status_1_and_untested_class_is_reported(tmp_path):
    write_images(tmp_path / "data")
    write_images(tmp_path / "data", ("rare",), count=1)
    options = "--data", "data", *TINY_OPTIONS, "--epochs", 0, "--qat-epochs", 0, "--out", "run"
    output = run_command(FAST_QAT, "train", *options, status=1, cwd=tmp_path)
    assert "FAILED. The model always predicts" in output
    assert "Next" not in output
    assert "no test image, so their accuracy is unknown: rare." in output
    # The confidence interval of the test accuracy.
    assert "9.7% to 70.0%" in output
    assert "always predicts" in (tmp_path / "run/report.html").read_text()
    assert api.train(out=tmp_path / "run", model=TINY_MODEL, resume=True).problems


def test_training_with_ood_examples_makes_the_model_reject_similar_images(image_directory, tmp_path):
    unknown_directory = write_images(tmp_path / "unknown", (UNKNOWN_LABEL,), count=60)
    held_out_images = sorted(write_images(tmp_path / "held-out", (UNKNOWN_LABEL,), count=20, seed=1).glob("*/*"))
    settings = TINY_SETTINGS | {"epochs": 10, "augmentation": {"camera": 0}}
    accepted_counts = {}
    for name, unknown in (("without", ()), ("with", unknown_directory)):
        run = api.train(image_directory, unknown=unknown, out=tmp_path / name, **settings)
        # "known" is the fraction of the test images that the model accepts as in-distribution.
        assert run.metrics["known"] >= 0.9
        accepted_counts[name] = sum(prediction.known for prediction in api.predict(run.folder, held_out_images))
    assert accepted_counts["without"] >= 14
    assert accepted_counts["with"] <= 4


def test_init_matches_existing_classes_by_name_and_adds_new_ones(trained_run, tmp_path):
    data = write_images(tmp_path / "data", ("7", "3", "+new"))
    run = train_until_calibration(data, init=trained_run, epochs=0, out=tmp_path / "run")
    initial_weights, weights = (load_tensors(path / "float.safetensors")[0] for path in (trained_run, run.directory))
    assert run.settings.recipe.size == 32
    assert torch.equal(weights["stem.0.weight"], initial_weights["stem.0.weight"])
    assert torch.equal(weights["classifier.weight"][1:], initial_weights["classifier.weight"][[3, 7]])
    with pytest.raises(InputError, match="activation silu"):
        api.train(data, init=trained_run, activation="relu6", out=tmp_path / "other")


def test_training_stops_early_and_excludes_duplicates_of_test_images(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_images(tmp_path / "data" / split, seed=seed)
    shutil.copy(tmp_path / "data/test/red/0.png", tmp_path / "data/train/red/leak.png")
    settings = {"size": 32, "epochs": 200, "patience": 2, "learning_rate": 0.02, "warmup": 0}
    run = train_until_calibration(tmp_path / "data", out=tmp_path / "run", drop_test_duplicates=True, **settings)
    assert 2 < len(load_tensors(run.float_weights)[1]["history"]) < 100
    assert [image.path.name for image in read_manifest(run.manifest) if image.split == "unused"] == ["leak.png"]


def test_board_with_too_little_ram_is_rejected_with_the_largest_size_that_fits(image_directory, tmp_path, capsys):
    (tmp_path / "small.toml").write_text('extends = "netduinoplus2"\nram = { origin = 0x20000000, size = "16K" }')
    options = {"model": f"{__name__}:GatedNetwork", "board": tmp_path / "small.toml", "out": tmp_path / "run"}
    with pytest.raises(DoesNotFitError, match=r"bytes short. The largest size that fits is --size 13\."):
        api.train(image_directory, size=15, **options)
    assert not (tmp_path / "run").exists()
    train_until("train_float_network", image_directory, size=13, **options)
    assert "The model will fit" in capsys.readouterr().out


def test_unavailable_device_is_rejected_with_the_available_ones(tmp_path):
    with pytest.raises(InputError, match=r"--device cuda:99 is not available. This machine has: cpu"):
        api.train(device="cuda:99", out=tmp_path / "run")
