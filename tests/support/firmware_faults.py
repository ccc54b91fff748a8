"""Injects faults into a copy of a built firmware. Patching a copy is much faster than building a faulty firmware."""

import re
import shutil

import numpy as np

from firmware_gen.project.firmware import Firmware


def copy_firmware(firmware, directory):
    """Copy `firmware` into a subdirectory of `directory`, and return the copy."""
    return Firmware(shutil.copytree(firmware.directory, directory / "firmware-copy"))


def corrupt_weights(firmware, layer_name, corrupt):
    """Replace a layer's packed int8 weights in the binary of `firmware`. `corrupt` maps the old array to a new one."""
    header = (firmware.directory / "native/model_weights.h").read_text()
    symbol = f"{layer_name.replace('.', '_')}_weights"
    (initializer,) = re.findall(rf"int8_t \w*{symbol}\[\] IN_FLASH = \{{(.*?)\}}", header, re.DOTALL)
    weights = np.array(re.findall(r"-?\d+", initializer), int).astype(np.int8)
    binary = firmware.binary.read_bytes()
    assert binary.count(weights.tobytes()) == 1
    firmware.binary.write_bytes(binary.replace(weights.tobytes(), np.int8(corrupt(weights)).tobytes()))
