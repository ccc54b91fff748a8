"""Compatibility with firmware that earlier releases generated."""

from firmware_gen import api
from tests.support.firmware import build_firmware, edit_before_building, get_small_firmware
from tests.support.images import write_images
from tests.support.small_models import build_small_model


def test_protocol_version_1_gives_the_same_prediction(tmp_path, tmp_path_factory, monkeypatch):
    def downgrade_protocol(source):
        """Convert harness.c to protocol version 1, whose replies lack the probability and the in-distribution flag."""
        lines = [line for line in source.splitlines() if "MODEL(probability)" not in line]
        return "\n".join([*lines, ""]).replace("PROTOCOL_VERSION 2", "PROTOCOL_VERSION 1")

    def classify_image(firmware):
        with api.open_device(firmware) as device:
            prediction = device.classify(image_path)
        return prediction.label, prediction.probability, prediction.known, prediction.outputs[0].tolist()

    image_path = write_images(tmp_path / "images", count=1) / "red/0.png"
    expected = classify_image(get_small_firmware("host", tmp_path_factory))
    edit_before_building(monkeypatch, "harness/harness.c", downgrade_protocol)
    assert classify_image(build_firmware(build_small_model(), "host", tmp_path)) == expected
