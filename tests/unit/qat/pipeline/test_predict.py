"""`qat predict` on directories."""

import csv
import json

import pytest
from typer.testing import CliRunner

from firmware_gen.tasks.classification.thresholds import UNREACHABLE_THRESHOLD, ClassThresholds
from firmware_gen.utils.errors import InputError
from qat import api, cli
from tests.support.color_runs import write_color_run, write_noisy_color_images


@pytest.fixture
def dataset(tmp_path):
    return write_noisy_color_images(tmp_path / "images", count=2)


@pytest.fixture
def run(dataset, tmp_path):
    thresholds = ClassThresholds(0.9, (0, UNREACHABLE_THRESHOLD, 0), (9, 0, 9))
    return write_color_run(tmp_path / "run", dataset, thresholds=thresholds)


def invoke_predict(*arguments):
    return CliRunner().invoke(cli.app, ["predict", *map(str, arguments)])


def test_directories_are_searched_recursively_in_name_order(run, dataset, capsys):
    expected_paths = [dataset / "red/1.png", *sorted(dataset.glob("*/*"))]
    (dataset / "notes.txt").touch()
    (dataset / "red/.hidden.png").touch()
    (dataset / "green/loop").symlink_to(dataset)
    predictions = list(api.predict(run, [dataset / "red/1.png", dataset]))
    assert [prediction.image for prediction in predictions] == expected_paths
    assert [prediction.label for prediction in predictions] == [path.parent.name for path in expected_paths]
    assert "not images, skipped: 1," in capsys.readouterr().out


def test_unreadable_image_in_a_directory_is_skipped_with_exit_status_1(run, dataset, tmp_path):
    (dataset / "blue/broken.jpg").write_text("not an image")
    result = invoke_predict(run, dataset, "--json", tmp_path / "rows.json", "--csv", tmp_path / "rows.csv")
    assert result.exit_code == 1
    assert "broken.jpg is not an image" in result.output and "Unreadable images, skipped: 1," in result.output
    assert result.output.count("uncertain, nearest to green") == 2
    records = json.loads((tmp_path / "rows.json").read_text())
    assert [record["accepted"] for record in records] == [True, True, False, False, True, True]
    rows = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert [(row["image"], row["label"]) for row in rows] == [(record["image"], record["label"]) for record in records]


def test_unreadable_named_file_is_an_error_that_keeps_the_previous_output(run, dataset, tmp_path):
    (broken_path := tmp_path / "broken.jpg").write_text("not an image")
    (json_path := tmp_path / "rows.json").write_text("previous result")
    result = invoke_predict(run, dataset, broken_path, "--json", json_path)
    assert isinstance(result.exception, InputError) and "broken.jpg" in str(result.exception)
    assert json_path.read_text() == "previous result"


def test_directory_without_images_is_rejected(run):
    with pytest.raises(InputError, match="contains no images"):
        next(api.predict(run, run))
