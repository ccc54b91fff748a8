"""Appends each sample's result to a file in the cache, so that `verify --resume` can continue an interrupted run."""

import hashlib
import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from firmware_gen.harness.dispatch import SampleResult
from firmware_gen.harness.samples import Sample
from firmware_gen.project.firmware import Firmware
from firmware_gen.storage.formats import FORMAT_VERSION
from firmware_gen.utils.app_directories import get_cache_directory


class Journal:
    """A JSON Lines file of results. Its name starts with `key`, a hash of the firmware, samples and test setup."""

    def __init__(self, firmware: Firmware, samples: Sequence[Sample], setup_key: object) -> None:
        """`setup_key` is a JSON-serializable value that covers all other settings that affect the results."""
        binary_digest = hashlib.sha256(firmware.binary.read_bytes()).hexdigest() if firmware.binary.exists() else None
        sample_keys = [sample.cache_key for sample in samples]
        # --resize and --normalize change the input tensors, but not always the binary.
        model = firmware.model
        input_key = model.pixel_input and repr(model.pixel_input.spec)
        key_fields = FORMAT_VERSION, model.digest.hex(), input_key, binary_digest, setup_key, sample_keys
        self.key = hashlib.sha256(json.dumps(key_fields).encode()).hexdigest()
        self.directory = get_cache_directory("verify")
        # The suffix is unique because several processes may verify the same firmware concurrently.
        self.path = self.directory / f"{self.key}-{uuid.uuid4().hex}.jsonl"

    def resume_latest(self) -> list[SampleResult]:
        """Switch to the newest file with the same key, if there is one, and return its results."""
        self.path = max(self.directory.glob(f"{self.key}-*"), key=lambda path: path.stat().st_mtime, default=self.path)
        results = []
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # A killed process can leave a truncated line.
                results.append(SampleResult(**json.loads(line)))
        return results

    def append_result(self, result: SampleResult) -> None:
        with self.path.open("a") as file:
            # The leading newline terminates any truncated line.
            file.write("\n" + json.dumps(asdict(result)))

    def delete_file(self) -> None:
        self.path.unlink(missing_ok=True)
