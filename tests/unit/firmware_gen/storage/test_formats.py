"""Versioned JSON records, and the migration of records that earlier releases wrote.

In run settings, `camera` is the probability of camera corruptions. `unknown`, `unlabelled` and `backgrounds` list the
sources of out-of-distribution, unlabeled and background images.
"""

import json

import pytest

from firmware_gen.storage import formats
from firmware_gen.utils.errors import DamagedFileError, InputError


def test_record_round_trips():
    assert formats.decode_record(formats.encode_record({"key": [1]}), "a.json") == {"key": [1]}


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": "x"}'])
def test_text_without_valid_version_is_rejected(text):
    with pytest.raises(DamagedFileError, match=r"a\.json is damaged"):
        formats.decode_record(text, "a.json")


def test_newer_version_is_rejected():
    version = formats.FORMAT_VERSION + 1
    with pytest.raises(InputError, match=f"has format {version}"):
        formats.decode_record(json.dumps({"format": version}), "a.json")


@pytest.mark.parametrize(("stored", "expected_camera"), [({"mixup": 1}, 0), ({"mixup": 1, "camera": 0.5}, 0.5)])
def test_run_settings_migration_fills_only_missing_keys(stored, expected_camera):
    record = formats.migrate_run_settings({"recipe": {"size": 32, "augmentation": stored}, "unknown": ["a"]})
    assert record == {
        "recipe": {"size": 32, "augmentation": {"mixup": 1, "camera": expected_camera}},
        "board": None,
        "unknown": ["a"],
        "unlabelled": [],
        "backgrounds": [],
    }


def test_model_metadata_migration_distinguishes_missing_bit_depth_from_null():
    assert formats.migrate_model_metadata({})["bit_depth"] == 16
    assert formats.migrate_model_metadata({"bit_depth": None})["bit_depth"] is None


def test_board_description_migration_replaces_system_and_drops_null_sdk():
    fields = {"name": "a", "system": "linux", "sdk": None}
    assert formats.migrate_board_description(fields) == {"name": "a", "architecture": "aarch64-linux"}
