"""Class names with special characters must pass unchanged through CSV, C, the terminal, XML and HTML."""

import subprocess
from xml.etree import ElementTree

import pytest
from PIL import Image

from firmware_gen import api as firmware_api
from qat import api
from tests.support.commands import run_command
from tests.support.html import ParsedPage
from tests.support.images import write_images
from tests.support.tiny_network import TINY_RECIPE

CLASS_NAMES = ['a"b', "*/", "%s", "<script>", "=1+1", "晚疫病", "[red]??/\\"]


@pytest.mark.usefixtures("fast_training")
def test_special_characters_in_class_names_are_preserved(tmp_path):
    write_images(tmp_path, list(map(str, range(len(CLASS_NAMES)))), count=8)
    quoted_names = ['"' + name.replace('"', '""') + '"' for name in CLASS_NAMES]
    rows = [
        f"{class_index}/{image_index}.png,{name}"
        for class_index, name in enumerate(quoted_names)
        for image_index in range(8)
    ]
    (tmp_path / "images.csv").write_text("\n".join(rows), encoding="utf-8")
    run = api.train(tmp_path / "images.csv", out=tmp_path / "run", **TINY_RECIPE)
    assert run.metrics["labels"] == sorted(CLASS_NAMES)

    firmware, image_path = firmware_api.generate("host", run.folder, out=tmp_path / "firmware"), tmp_path / "0.ppm"
    with firmware_api.open_device(firmware) as device:
        assert [device._device.read_label(index) for index in range(len(CLASS_NAMES))] == sorted(CLASS_NAMES)
    Image.open(tmp_path / "0/0.png").save(image_path)
    (prediction,) = api.predict(run.folder, image_path)
    assert subprocess.check_output([firmware.binary, image_path]).decode().split("\t")[1] == prediction.label
    output = run_command("qat", "predict", run.folder, image_path, "--top", 9)
    assert all(f" {name} " in output for name in CLASS_NAMES)

    run_command("firmware_gen", "verify", firmware.folder, "--max-drop", 100, "--junit", tmp_path / "junit.xml")
    # "bytes" is the name of the bit-exactness check.
    assert "bytes" in {case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")}
    for page in map(ParsedPage, (run.folder / "report.html", firmware.folder / "verify.html")):
        assert set(CLASS_NAMES) <= page.texts
        assert "script" not in page.tags
