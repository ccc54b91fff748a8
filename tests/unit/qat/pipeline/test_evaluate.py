"""The per-image rows of `qat eval`, and its option --split."""

import csv
import json
import shutil

import numpy as np
import pytest

from firmware_gen.tasks.classification.thresholds import UNREACHABLE_THRESHOLD, ClassThresholds
from firmware_gen.utils.errors import InputError
from qat import api, cli
from tests.support.color_classifier import write_color_onnx
from tests.support.color_runs import write_color_run, write_noisy_color_images


@pytest.fixture
def dataset(tmp_path):
    return write_noisy_color_images(tmp_path / "images")


@pytest.fixture
def run(dataset, tmp_path):
    return write_color_run(tmp_path / "run", dataset)


def list_file_names(metrics):
    return sorted({row["image"][-5:] for row in metrics["predictions"]})


def test_rows_describe_each_image_in_json_and_csv(dataset, tmp_path):
    thresholds = ClassThresholds(0.9, (0, UNREACHABLE_THRESHOLD, 0), (9, 0, 9))
    run = write_color_run(tmp_path / "run", dataset, ["red", "blue", "green"], thresholds=thresholds)
    # The float model undoes the swap of green and blue.
    write_color_onnx(run / "float.onnx", np.eye(3)[[0, 2, 1]])
    metrics = api.evaluate(run, csv=tmp_path / "rows.csv")
    rows = metrics["predictions"]
    assert (metrics["split"], metrics["held_out"], metrics["split_warning"]) == ("test", True, None)
    assert [(row["label"], row["predicted_label"], row["correct"], row["accepted"]) for row in rows[::2]] == [
        ("blue", "green", False, True),
        ("green", "blue", False, False),
        ("red", "red", True, True),
    ]
    assert [row["float_predicted_label"] for row in rows] == [row["label"] for row in rows]
    predictions = api.predict(run, [row["image"] for row in rows])
    assert [(row["probability"], row["accepted"]) for row in rows] == [
        (prediction.probability, prediction.accepted) for prediction in predictions
    ]
    with (tmp_path / "rows.csv").open(encoding="utf-8", newline="") as file:
        csv_rows = list(csv.DictReader(file))
    assert len(csv_rows) == metrics["images"] == 6
    assert csv_rows[0] == {
        "image": str(dataset / "blue/4.png"),
        "source": "images",
        "split": "test",
        "label": "blue",
        "predicted_label": "green",
        "probability": str(rows[0]["probability"]),
        "correct": "false",
        "known": "",
        "accepted": "true",
        "float_predicted_label": "blue",
        "held_out": "true",
    }


@pytest.mark.parametrize(("split", "file_names"), [("train", ["0.png", "1.png", "2.png"]), ("val", ["3.png"])])
def test_training_split_is_marked_in_every_output(run, split, file_names, tmp_path, capsys):
    json_path, csv_path = tmp_path / "result.json", tmp_path / "rows.csv"
    cli.app(["eval", str(run), f"--split={split}", f"--json={json_path}", f"--csv={csv_path}"], standalone_mode=False)
    metrics, output = json.loads(json_path.read_text()), capsys.readouterr().out
    assert list_file_names(metrics) == file_names
    assert (metrics["split"], metrics["held_out"], metrics["seen_images"]) == (split, False, 0)
    assert f"Top-1, {split} split (not held out)" in output and metrics["split_warning"] in output
    rows = csv.DictReader(csv_path.read_text().splitlines())
    assert {(row["split"], row["held_out"]) for row in rows} == {(split, "false")}


def test_training_split_is_marked_in_the_report(run, tmp_path, monkeypatch):
    monkeypatch.setattr("qat.report.run_report.compare_boards", lambda *_arguments, **_options: [])
    metrics = api.evaluate(run, split="val", html=tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "<h1>run: val split, not held out</h1>" in report and metrics["split_warning"] in report
    assert "test images" not in report


def test_split_of_a_moved_dataset_is_found_by_its_hashes(run, dataset):
    moved_dataset = dataset.rename(dataset.with_name("moved"))
    with pytest.raises(InputError, match="3 of the val images have moved"):
        api.evaluate(run, split="val")
    metrics = api.evaluate(run, moved_dataset, split="val")
    assert list_file_names(metrics) == ["3.png"]
    assert {row["split"] for row in metrics["predictions"]} == {"val"}


def test_split_directory_of_another_dataset_is_scored(run, tmp_path):
    for seed, (split, count) in enumerate([("train", 2), ("test", 1)], 1):
        write_noisy_color_images(tmp_path / "other" / split, count, seed)
    assert api.evaluate(run, tmp_path / "other", split="train")["images"] == 6
    with pytest.raises(InputError, match="other has no val split"):
        api.evaluate(run, tmp_path / "other", split="val")


def test_model_without_a_training_record_is_not_reported_as_held_out(run, dataset, tmp_path):
    metrics = api.evaluate(shutil.copy(run / "model.tflite", tmp_path / "bare.tflite"), dataset)
    assert metrics["held_out"] is None and "no record" in metrics["split_warning"]


def test_unknown_split_is_rejected(run):
    with pytest.raises(InputError, match="not 'unused'"):
        api.evaluate(run, split="unused")


def test_outputs_replace_no_input_and_no_other_output(run, dataset, tmp_path):
    (table := tmp_path / "data.csv").write_text("image,label\nimages/red/4.png,red\n")
    for path in (table, run / "split.json", run / "settings.json", dataset / "red/0.png"):
        content = path.read_bytes()
        with pytest.raises(InputError, match="would overwrite an input"):
            api.evaluate(run, table, csv=path)
        assert path.read_bytes() == content
    with pytest.raises(InputError, match="is a directory"):
        api.evaluate(run, csv=dataset)
    with pytest.raises(InputError, match="--csv and --html both name"):
        api.evaluate(run, csv=tmp_path / "result", html=tmp_path / "result")


def test_outputs_replace_no_label_file_of_a_dataset_directory(run, dataset, tmp_path):
    (groups := dataset / "groups.csv").write_text("image,label,group\nred/4.png,red,a\nblue/4.png,blue,b\n")
    content, bare_model = groups.read_bytes(), shutil.copy(run / "model.tflite", tmp_path / "bare.tflite")
    for arguments in (
        ["eval", run, f"--csv={groups}"],
        ["eval", bare_model, f"--data={dataset}", f"--csv={groups}"],
        ["predict", run, dataset, f"--csv={groups}"],
        ["compare", bare_model, run, f"--json={groups}"],
    ):
        with pytest.raises(InputError, match="would overwrite an input"):
            cli.app(list(map(str, arguments)), standalone_mode=False)
    assert groups.read_bytes() == content
    # An earlier result in the dataset's directory is not an input.
    (dataset / "rows.csv").write_text("earlier result")
    api.evaluate(run, csv=dataset / "rows.csv")
    assert (dataset / "rows.csv").read_text().startswith("image,")
