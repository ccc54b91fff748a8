"""The version of the stored formats, and the migrations of stored data from earlier versions.

A record is a JSON object whose key "format" holds FORMAT_VERSION. A release reads every version up to the one that it
writes. A new optional key needs a new version only if a release that ignores the key would give wrong results, so the
migrations test for missing keys instead of comparing versions.

Below, a run is the output directory of one training, and its recipe is its training settings. A backbone is the
output of `qat pretrain`. seen.json holds the perceptual hashes of a run's images, for detecting data leakage.

    Stored data                             Migration
    settings.json, backbone.json            migrate_run_settings
    weights (.safetensors)                  migrate_unwrapped_weights
    split.json                              migrate_manifest
    seen.json (format 2 and later)          migrate_leakage_index
    the "qat" metadata of a .tflite file    migrate_model_metadata
    a firmware directory's report.json      migrate_board_description; keys added since are optional
    metrics.json                            none: keys added since the first version are optional
    the journal of `atomic_replace`         none
    the journal of `verify`                 none: its file name is a hash that includes FORMAT_VERSION

The following earlier data has no equivalent in the current format, or can be converted only with code from a package
that this module cannot import. Each case is handled where the data is read.

    Earlier data                            Handled in
    a run without seen.json                 firmware_gen.datasets.leakage_index, which hashes the run's images
    an archive cached without label files   firmware_gen.datasets.archives, which extracts it again
    a temporary directory without a lock    firmware_gen.utils.temporary_directories, which removes it when idle
    firmware with protocol version 1        firmware_gen.harness.device, which parses both versions
    a recipe without "input_layout"         qat.models.stored_runs, which runs the user's module to detect it
    a recipe without "full_rate_steps"      qat.pipeline.inheritance, which uses the preset's value
    a QAT checkpoint with outdated layers   qat.training.quantized_training, which restarts QAT
    outdated optimizer parameter groups     qat.training.optimizers, which resets the optimizer state
"""

import json
from collections.abc import Set
from pathlib import Path
from typing import Any

from firmware_gen.utils.errors import DamagedFileError, InputError

type Record = dict[str, Any]

# Format 3 adds keys that change a model's predictions: class thresholds, and a third-party model's resize mode.
FORMAT_VERSION = 3
# Before the bit depth was stored, 16-bit image files were always scaled by their full range.
LEGACY_BIT_DEPTH = 16
FORMAT_1_ARCHITECTURE_BY_SYSTEM = {"bare-metal": "cortex-m", "linux": "aarch64-linux"}


def add_format_version(fields: Record) -> Record:
    return {"format": FORMAT_VERSION, **fields}


def encode_record(fields: Record) -> str:
    """Return `fields` as a JSON object with the current format version."""
    return json.dumps(add_format_version(fields))


def decode_record(text: str | bytes, origin: object) -> Record:
    """Return the fields of the record in `text`, without the version. `origin` names the record in error messages."""
    try:
        fields: Record = json.loads(text)
        version = int(fields.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{origin} is damaged, or was not written by this tool.") from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format {version}, and this release reads formats up to {FORMAT_VERSION}. Upgrade this tool."
        )
    return fields


def migrate_run_settings(record: Record) -> Record:
    """Return the settings of a run or a backbone with all current keys.

    Format 1 stored no board and no directories of unlabeled images ("unknown", "unlabelled" and "backgrounds"). Its
    runs also trained without camera corruptions (the augmentation "camera"), which are now on by default.
    """
    augmentation = {"camera": 0.0} | record["recipe"].get("augmentation", {})
    defaults: Record = {"board": None, "unknown": [], "unlabelled": [], "backgrounds": []}
    return defaults | record | {"recipe": record["recipe"] | {"augmentation": augmentation}}


def migrate_unwrapped_weights(weights: dict[str, Any], network_keys: Set[str], prefix: str = "") -> None:
    """Rename each key `prefix + key` of `weights` to `prefix + "network." + key`, in place.

    Nothing changes unless the keys that start with `prefix`, with that prefix removed, are exactly `network_keys`.

    A user's channels-last network is now the attribute `network` of an input wrapper. Earlier releases stored the
    network without that wrapper.
    """
    if network_keys == {key.removeprefix(prefix) for key in weights if key.startswith(prefix)}:
        weights.update({f"{prefix}network.{key}": weights.pop(prefix + key) for key in network_keys})


def migrate_manifest(record: Record, directory: Path) -> Record:
    """Return a split.json record with the key "folder". If the key is missing (format 1), it is set to `directory`.

    A missing "bit_depth" is not filled in: only a run that resumes training has to assume LEGACY_BIT_DEPTH.
    """
    return {"folder": directory} | record


def migrate_leakage_index(record: Record) -> Record:
    """Return a seen.json record with all current keys. Earlier files have no luma thumbnails and no bit depths."""
    return {"luma": {"train": "", "val": "", "test": ""}, "bit_depths": [LEGACY_BIT_DEPTH]} | record


def migrate_model_metadata(record: Record) -> Record:
    """Return a .tflite file's metadata with all current keys. Format 1 has only "preparation" and "labels".

    "preparation" describes the image preprocessing.
    "known_output" is the index of the output that tells whether an image is in-distribution, or None if there is none.
    """
    return {"temperature": 1.0, "known_output": None, "bit_depth": LEGACY_BIT_DEPTH} | record


def migrate_board_description(fields: Record) -> Record:
    """Return the "board_description" of a report.json with the current keys.

    Format 1 has the key "system" instead of "architecture", and has "sdk": null for a board without an SDK.
    """
    migrated = {key: value for key, value in fields.items() if key != "system" and (key, value) != ("sdk", None)}
    if "system" in fields:
        migrated["architecture"] = FORMAT_1_ARCHITECTURE_BY_SYSTEM.get(str(fields["system"]), fields["system"])
    return migrated
