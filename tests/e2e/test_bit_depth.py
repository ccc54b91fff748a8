"""Inference scales 16-bit files by the bit depth that was detected in training and stored in the model."""

import json

import numpy as np
import pytest
from PIL import Image

import firmware_gen.api as firmware_api
from firmware_gen.datasets.layouts import list_directory_images
from firmware_gen.datasets.manifest import read_bit_depth
from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.imaging.preprocessing import decode_image, preprocess_image
from firmware_gen.model.model import Model
from firmware_gen.tflite.reader import read_tflite
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.errors import InputError
from qat import api
from qat.data.dataset import open_dataset
from tests.support.datasets import prepare_run
from tests.support.fast_training import reduce_final_steps
from tests.support.images_16_bit import IMAGE_SIZE, read_scaled_pixels, write_16_bit_dataset, write_16_bit_png


@pytest.fixture(scope="module")
def run_12_bit(tmp_path_factory):
    """The directory of a run that was trained on the 12-bit images in `../data`. Both were moved after training."""
    root = tmp_path_factory.mktemp("bit_depth") / "project"
    with pytest.MonkeyPatch.context() as patch:
        reduce_final_steps(patch)
        api.train(write_16_bit_dataset(root / "data", 12), out=root / "run", size=IMAGE_SIZE, epochs=4, qat_epochs=0)
    return root.rename(root.with_name("moved")) / "run"


def rewrite_metadata(run_directory, path, bit_depth_fields):
    """Copy the run's model to `path`, with the metadata key bit_depth replaced by `bit_depth_fields`."""
    graph = read_tflite((run_directory / "model.tflite").read_bytes())
    record = {key: value for key, value in json.loads(graph.metadata["qat"]).items() if key != "bit_depth"}
    graph.metadata["qat"] = json.dumps(record | bit_depth_fields).encode()
    path.write_bytes(write_tflite(graph))
    return path


def test_inference_scales_dark_image_as_training_did(run_12_bit, tmp_path):
    data = run_12_bit.parent / "data"
    path, reference = data / "dark/0.png", tmp_path / "8_bit.png"
    Image.fromarray(read_scaled_pixels(path, 12).astype(np.uint8)).save(reference)
    assert np.array_equal(Model.load(run_12_bit / "model.tflite").load_image(path), decode_image(reference))
    actual, expected, bright = api.predict(run_12_bit, [path, reference, data / "bright/0.png"])
    assert actual.probabilities == expected.probabilities != bright.probabilities
    metrics = api.evaluate(run_12_bit, data)
    # "seen_images" counts the images that were excluded from evaluation because training used them.
    assert (metrics["images"], metrics["seen_images"], metrics["int8_top1"]) == (4, 20, 1)
    firmware = firmware_api.generate("host", run_12_bit, out=tmp_path / "firmware")
    assert read_bit_depth(firmware.manifest) == 12
    metrics = firmware_api.verify(firmware, data).figures
    assert (metrics["images"], metrics["seen_images"]) == (4, 20)
    assert np.array_equal(firmware.model.load_image(path), decode_image(reference))


def test_few_out_of_range_samples_saturate_but_16_bit_data_is_rejected(run_12_bit, tmp_path):
    model, samples = Model.load(run_12_bit / "model.tflite"), np.full((IMAGE_SIZE, IMAGE_SIZE, 1), 1600)
    samples[0] = 4096
    write_16_bit_png(tmp_path / "highlight.png", samples)
    assert model.load_image(tmp_path / "highlight.png")[:2, 0, 0].tolist() == [255, 100]
    write_16_bit_png(tmp_path / "16_bit.png", samples * 15)
    with pytest.raises(InputError, match=r"16_bit\.png has samples up to 61,440.*12-bit"):
        model.load_image(tmp_path / "16_bit.png")


@pytest.mark.parametrize(("detected", "expected"), [(8, 8), (10, 12), (14, 14)])
def test_evaluation_excludes_training_images_of_init_run_at_any_bit_depth(detected, expected, run_12_bit, tmp_path):
    data = write_16_bit_dataset(tmp_path / "data", detected, seed=1)
    run = prepare_run(tmp_path / "run", data, run_12_bit)
    assert open_dataset(run).bit_depth == expected
    run.tflite.write_bytes((run_12_bit / "model.tflite").read_bytes())
    assert api.evaluate(run.directory, run_12_bit.parent / "data")["seen_images"] == 20


def test_model_stored_without_bit_depth_key_uses_16_bits(run_12_bit, tmp_path):
    model, images = (
        Model.load(rewrite_metadata(run_12_bit, tmp_path / "a.tflite", {})),
        list_directory_images(run_12_bit.parent / "data"),
    )
    model.select_bit_depth(images)
    assert np.array_equal(model.load_image(images[0].path), read_scaled_pixels(images[0].path, 16))
    assert np.array_equal(
        preprocess_image(images[0].path, InputSpec.square(IMAGE_SIZE)), read_scaled_pixels(images[0].path, 16)
    )


def test_model_stored_without_bit_depth_key_warns_once_about_black_images(run_12_bit, tmp_path, capsys):
    api.evaluate(rewrite_metadata(run_12_bit, tmp_path / "a.tflite", {}), run_12_bit.parent / "data")
    assert " ".join(capsys.readouterr().out.split()).count("almost black") == 1


def test_model_trained_on_8_bit_files_is_evaluated_at_dataset_bit_depth(run_12_bit, tmp_path, capsys):
    path, data = (
        rewrite_metadata(run_12_bit, tmp_path / "a.tflite", {"bit_depth": None}),
        run_12_bit.parent / "data",
    )
    assert api.evaluate(path, data)["int8_top1"] == 1
    firmware = firmware_api.generate("host", path, out=tmp_path / "firmware")
    assert firmware_api.verify(firmware, data).figures["device_top1"] == 1
    assert np.array_equal(Model.load(path).load_image(data / "dark/0.png"), read_scaled_pixels(data / "dark/0.png", 16))
    assert "almost black" in " ".join(capsys.readouterr().out.split())


def test_trained_run_finds_test_split_after_move(run_12_bit):
    metrics = api.evaluate(run_12_bit)
    assert (metrics["images"], metrics["seen_images"]) == (4, 0)
