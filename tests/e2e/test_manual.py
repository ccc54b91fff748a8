"""Runs the commands of docs/tutorial.md and the example of docs/python.md with a tiny network and synthetic images."""

import json
import shlex
from pathlib import Path

import pytest
from PIL import Image

from qat import api
from tests.support.commands import run_command
from tests.support.fast_training import FAST_QAT
from tests.support.images import write_images
from tests.support.paths import get_documented_code, list_code_blocks
from tests.support.tiny_network import TINY_RECIPE

# The tutorial's input sizes, and the smaller ones that replace them here.
REDUCED_SIZES = {"96": "8", "96x64": "12x8"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The current directory, with the files that the manual's examples refer to."""
    write_images(tmp_path / "images")
    Image.open(tmp_path / "images/red/0.png").save(tmp_path / "leaf.jpg")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_json(path):
    return json.loads(Path(path).read_text())


def test_tutorial_commands_produce_verified_firmware(working_directory):
    recipe_path = working_directory / "tiny.toml"
    recipe_path.write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in TINY_RECIPE.items()))
    (working_directory / "labels.txt").write_text("\n".join(sorted(path.name for path in Path("images").iterdir())))
    blocks = [block for block in list_code_blocks("tutorial.md", "sh") if "--port" not in block]
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if arguments[0] == "train":
            program, arguments = FAST_QAT, [REDUCED_SIZES.get(argument, argument) for argument in arguments]
            arguments += ["--recipe", recipe_path]
        run_command(program, *arguments, cwd=working_directory)

    first_metrics, gray_metrics = read_json("runs/beans/metrics.json"), read_json("runs/gray/metrics.json")
    for result, metrics in ((read_json("result.json"), first_metrics), (read_json("gray-result.json"), gray_metrics)):
        assert result["passed"] and result["images"] > 0 and result["mismatches"] == 0
        assert result["device_top1"] == metrics["int8_top1"]
    assert read_json("gray-result.json")["front_end"]
    assert len(read_json("audit.json")["label_issues"]) == len(list(Path("images").glob("*/*")))
    assert len(Path("test-rows.csv").read_text().splitlines()) == 1 + first_metrics["images"]
    assert read_json("comparison.json")["images"] == first_metrics["images"]
    assert read_json("runs/quantized/metrics.json")["agreement"] >= 0.9


@pytest.mark.usefixtures("fast_training")
def test_python_example_gives_the_same_results_on_host_and_device(monkeypatch):
    train = api.train
    monkeypatch.setattr(api, "train", lambda data, **settings: train(data, **settings | TINY_RECIPE))
    variables = {}
    exec(get_documented_code("python.md", "import api"), variables)
    assert variables["metrics"]["int8_top1"] == variables["run"].metrics["int8_top1"]
    assert variables["verdict"].figures["device_top1"] == variables["metrics"]["int8_top1"]
    assert variables["prediction"].label == variables["host_prediction"].label
