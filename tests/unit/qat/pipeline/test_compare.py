"""`qat compare`, with models whose errors come from permuted class names."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image, ImageFile

from firmware_gen.api import generate
from firmware_gen.datasets.leakage_index import read_leakage_index
from firmware_gen.imaging.input_spec import ResizeMode
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import DoesNotFitError, InputError
from qat import api, cli
from qat.evaluation.resources import BoardResources
from qat.runs.recipe import Recipe
from tests.support.color_classifier import COLOR_LABELS, build_color_tflite
from tests.support.color_runs import write_color_run, write_noisy_color_images
from tests.support.html import ParsedPage

ONLY_RED_CORRECT, ONLY_BLUE_CORRECT = ["red", "blue", "green"], ["green", "red", "blue"]


@pytest.fixture
def dataset(tmp_path):
    return write_noisy_color_images(tmp_path / "images")


@pytest.fixture
def write_run(dataset, tmp_path):
    return lambda name, *arguments, **options: write_color_run(tmp_path / name, dataset, *arguments, **options)


def compare_accuracy(*arguments, **options):
    return api.compare(*arguments, board="none", **options)


def list_images(rows):
    return sorted("/".join(row["image"].split("/")[-2:]) for row in rows)


def test_fixed_and_regressed_images_and_class_changes(write_run, tmp_path):
    a = write_run("<i>a", ONLY_RED_CORRECT)
    b = write_run("b", ONLY_BLUE_CORRECT, shape=(1, 9, 12, 3), resize_mode=ResizeMode.CROP)
    record = compare_accuracy(a, b, html=tmp_path / "report.html")
    assert list_images(record["fixed"]) == ["blue/4.png", "blue/5.png"]
    assert list_images(record["regressed"]) == ["red/4.png", "red/5.png"]
    assert [record["fixed"][0][name]["predicted_label"] for name in "ab"] == ["green", "blue"]
    assert {label: row["top1_change"] for label, row in record["classes"].items()} == {"red": -1, "blue": 1, "green": 0}
    assert (record["top1_change"], record["p_value"], record["significant"]) == (0, 1, False)
    assert record["b"]["input"] == {"width": 12, "height": 9, "channels": 3, "resize": "crop"}
    page = ParsedPage(tmp_path / "report.html")
    assert len(page.urls) == 4 and all(url.startswith("data:image/") for url in page.urls)
    assert {"4.png", "5.png", "not significant"} <= page.texts and "i" not in page.tags


@pytest.mark.parametrize(("sign", "conclusion"), [(1, "better"), (-1, "worse")])
def test_command_reports_a_significant_difference(write_run, sign, conclusion, tmp_path, capsys):
    runs = [write_run("a", ONLY_RED_CORRECT), write_run("b")][::sign]
    new_dataset, json_path = write_noisy_color_images(tmp_path / "new", count=4, seed=1), tmp_path / "result.json"
    options = f"--data={new_dataset}", "--board=none", f"--json={json_path}"
    cli.app(["compare", *map(str, runs), *options], standalone_mode=False)
    record = json.loads(json_path.read_text())
    assert (record["top1_change"], record["p_value"]) == pytest.approx((sign * 8 / 12, 2 * 0.5**8))
    assert all(sign * bound > 0 for bound in record["top1_change_interval"])
    assert f"B is significantly {conclusion} than A" in capsys.readouterr().out


def test_images_that_either_model_trained_or_validated_on_are_excluded(write_run, dataset):
    a = write_run("a", ONLY_RED_CORRECT)
    b = write_run("b", splits=("train", "test", "train", "test", "val", "test"))
    record = compare_accuracy(a, b)
    assert list_images(record["fixed"]) == ["blue/5.png", "green/5.png"]
    assert (record["images"], record["seen_images"]) == (3, 9)
    assert (record["a"]["seen_images"], record["b"]["seen_images"]) == (6, 3)
    record = compare_accuracy(a, b, dataset)
    assert (record["images"], record["seen_images"]) == (3, 15)


def test_runs_without_a_common_held_out_image_are_rejected(write_run):
    with pytest.raises(InputError, match="seen in training by at least one"):
        compare_accuracy(write_run("a"), write_run("b", splits=("test", *["train"] * 5)))


def test_copies_of_a_dataset_count_once_and_each_file_is_decoded_once(write_run, dataset, tmp_path, monkeypatch):
    a = write_run("a", ONLY_RED_CORRECT)
    b = write_color_run(tmp_path / "b", shutil.copytree(dataset, tmp_path / "copy"), shape=(1, 9, 12, 3))
    decode_counts, load = Counter(), ImageFile.ImageFile.load

    def count_and_load(image):
        decode_counts[image.filename] += bool(image.tile)
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", count_and_load)
    assert compare_accuracy(a, b, html=tmp_path / "report.html")["images"] == 6
    assert list(decode_counts.values()) == [1] * 12


def test_labels_that_changed_between_the_runs(write_run, dataset):
    a = write_run("a")
    (dataset / "blue/4.png").unlink()
    (dataset / "red/4.png").rename(dataset / "blue/4.png")
    record = compare_accuracy(a, write_run("b"))
    # red/4.png is missing, and blue/4.png is now a red image, which both models classify as red.
    assert (record["missing_images"], record["images"], record["classes"]["blue"]["a_top1"]) == (1, 5, 0.5)
    manifest = json.loads((a / "split.json").read_text())
    manifest["photos"][-1]["label"] = "green"
    (a / "split.json").write_text(json.dumps(manifest))
    record = compare_accuracy(a, a.with_name("b"))
    assert (record["conflicting_images"], record["images"]) == (1, 4)


def test_prediction_of_a_class_that_one_model_lacks_is_an_error(write_run):
    record = compare_accuracy(write_run("a"), write_run("b", ["red", "sky", "green"]))
    assert (record["common_classes"], record["other_class_images"]) == (["red", "green"], {"blue": 2})
    assert (record["a"]["other_classes"], record["b"]["other_classes"]) == (["blue"], ["sky"])
    assert (record["a"]["other_class_predictions"], record["b"]["other_class_predictions"]) == (0, 2)
    assert list_images(record["regressed"]) == ["green/4.png", "green/5.png"]
    with pytest.raises(InputError, match="no class in common"):
        compare_accuracy(write_run("c"), write_run("d", "xyz"))


def test_third_party_model_takes_labels_and_is_reported_as_unchecked(write_run, dataset, tmp_path, capsys):
    run, bare_model, labels = write_run("a", ONLY_RED_CORRECT), tmp_path / "bare.tflite", tmp_path / "labels.txt"
    bare_model.write_bytes(build_color_tflite())
    labels.write_text("\n".join(COLOR_LABELS))
    with pytest.raises(InputError, match=r"bare\.tflite contains no class names"):
        compare_accuracy(run, bare_model)
    cli.app(["compare", str(run), str(bare_model), f"--labels={labels}", "--board=none"], standalone_mode=False)
    assert f"Warning: B ({bare_model}) has no record of its training images" in capsys.readouterr().out
    record = compare_accuracy(run, bare_model, labels=labels)
    assert [record[name]["int8_top1"] for name in "ab"] == [pytest.approx(1 / 3), 1]
    assert [record[name]["has_training_record"] for name in "ab"] == [True, False]
    assert compare_accuracy(run, run, labels=(None, labels))["b"]["int8_top1"] == 1
    with pytest.raises(InputError, match="both models come from `qat`"):
        compare_accuracy(run, run, labels=labels)
    with pytest.raises(InputError, match="Neither model has a list"):
        compare_accuracy(bare_model, bare_model, labels=labels)


def test_resources_are_those_of_the_generated_firmware(write_run, tmp_path):
    a = write_run("a", board="nucleo-f446re")
    b = write_run("b", shape=(1, 24, 24, 3), recipe=Recipe(size=32, frame_size=(32, 24)))
    record, report = api.compare(a, b), generate("nucleo-f446re", b, out=tmp_path / "firmware").report
    assert report.front_end and (record["frame"]["width"], record["frame"]["height"]) == (32, 24)
    assert record["board"] == "nucleo-f446re" and record["b"]["fits"]
    assert all(record["b"][key] == getattr(report, key) for key in ("estimated_ms", "flash_bytes", "ram_bytes"))
    assert 0 < record["a"]["estimated_ms"] < record["b"]["estimated_ms"]


def test_board_defaults_to_that_of_b_then_a(write_run, monkeypatch):
    monkeypatch.setattr("qat.pipeline.compare.measure_resources", lambda *_arguments: BoardResources())
    no_board, pico, pico2 = write_run("a"), write_run("b", board="pico"), write_run("c", board="pico2")
    assert api.compare(no_board, no_board)["board"] == "nucleo-h743zi"
    assert api.compare(pico, pico2)["board"] == "pico2"
    assert api.compare(pico, write_run("d", board="/moved/board.toml"))["board"] == "pico"
    assert api.compare(pico, pico2, board="teensy41")["board"] == "teensy41"


def test_accuracy_is_compared_even_if_a_model_does_not_fit(write_run, monkeypatch, capsys):
    def reject_model(*_arguments):
        raise DoesNotFitError("9 bytes short.")

    monkeypatch.setattr("qat.evaluation.resources.dry_run_build_allowing_flash_overflow", reject_model)
    cli.app(["compare", str(write_run("a")), str(write_run("b"))], standalone_mode=False)
    output = capsys.readouterr().out
    assert "A and B: 9 bytes short." in output and "not significant" in output


def write_reencoded_copy(dataset, directory):
    """Write each image of `dataset` under `directory` with the same name and slightly different pixels."""
    for path in dataset.glob("*/*.png"):
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / path.relative_to(dataset), "JPEG", quality=95, subsampling=0)
    return directory


def test_reencoded_copies_in_the_two_test_splits_count_once(write_run, dataset, tmp_path):
    b = write_color_run(tmp_path / "b", write_reencoded_copy(dataset, tmp_path / "copy"))
    record = compare_accuracy(write_run("a", ONLY_RED_CORRECT), b)
    # Counted twice, the four fixed images would be significant.
    assert (record["images"], len(record["fixed"]), record["significant"]) == (6, 4, False)


def test_test_image_of_an_init_run_is_excluded_if_its_copy_was_trained_on(write_run, dataset, tmp_path):
    a, copy = write_run("a"), write_reencoded_copy(dataset, tmp_path / "copy")
    b = write_color_run(tmp_path / "b", copy, splits=(*["train"] * 5, "test"))
    # `qat train --init` extends the index of the earlier run in the same way.
    inherited_index = read_leakage_index(ModelFiles(a))
    for split, image_hashes in read_leakage_index(ModelFiles(b)).hashes_by_split.items():
        inherited_index.hashes_by_split[split] += image_hashes
    inherited_index.write(b / "seen.json")
    assert compare_accuracy(a, b)["images"] == 3
    assert list_images(api.evaluate(b, dataset)["predictions"]) == ["blue/5.png", "green/5.png", "red/5.png"]


@pytest.mark.parametrize(("splits", "is_partial", "seen_count"), [(["train"] * 6, True, 3), (["test"] * 6, False, 0)])
def test_index_without_the_training_images_is_no_training_record(
    write_run, dataset, tmp_path, splits, is_partial, seen_count
):
    """The first case is a run of `qat quantize`, and the second a firmware directory of format 1."""
    other_dataset = write_noisy_color_images(tmp_path / "other", count=1, seed=1)
    b = write_color_run(tmp_path / "b", other_dataset, splits=splits)
    replace(read_leakage_index(ModelFiles(b)), is_partial=is_partial).write(b / "seen.json")
    data = [dataset, other_dataset] if is_partial else [dataset]
    record, metrics = compare_accuracy(write_run("a"), b, data), api.evaluate(b, data)
    assert [record[name]["has_training_record"] for name in "ab"] == [True, False]
    assert record["b"]["seen_images"] == metrics["seen_images"] == seen_count
    assert metrics["held_out"] is None and "no record" in metrics["split_warning"]


def test_classes_are_matched_by_name_and_not_by_index(write_run):
    # With red and blue exchanged in the class order, B is correct only on green.
    record = compare_accuracy(write_run("a"), write_run("b", COLOR_LABELS[::-1]))
    assert {label: row["b_top1"] for label, row in record["classes"].items()} == {"red": 0, "green": 1, "blue": 0}
    assert {(row["label"], row["b"]["predicted_label"]) for row in record["regressed"]} == {
        ("red", "blue"),
        ("blue", "red"),
    }
