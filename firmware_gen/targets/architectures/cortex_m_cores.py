"""The instruction set features of each Cortex-M core, and the features that a compiled library requires."""

import re
from dataclasses import dataclass
from pathlib import Path

from firmware_gen.targets.board import Board
from firmware_gen.utils.external_tools import find_tool, run_tool

# The features, named as they appear in error messages.
V6, V7, V8_BASE, V8_MAIN, V8_1 = "Armv6-M", "Armv7-M", "Armv8-M Baseline", "Armv8-M Mainline", "Armv8.1-M"
DSP, HELIUM = "the DSP extension", "Helium"
FPU, FPV5, DOUBLE = "an FPU", "FPv5 instructions", "double-precision floating point"

# Each core is listed with its most capable FPU option. The board's `isa` adds optional DSP and Helium support.
CORE_FEATURES = {
    "cortex-m0": {V6},
    "cortex-m0plus": {V6},
    "cortex-m1": {V6},
    "cortex-m23": {V6, V8_BASE},
    "cortex-m3": {V6, V7},
    "cortex-m4": {V6, V7, DSP, FPU},
    "cortex-m7": {V6, V7, DSP, FPU, FPV5, DOUBLE},
    "cortex-m33": {V6, V7, V8_BASE, V8_MAIN, FPU, FPV5},
    "cortex-m35p": {V6, V7, V8_BASE, V8_MAIN, FPU, FPV5},
    "cortex-m55": {V6, V7, V8_BASE, V8_MAIN, V8_1, FPU, FPV5, DOUBLE},
    "cortex-m85": {V6, V7, V8_BASE, V8_MAIN, V8_1, FPU, FPV5, DOUBLE},
}
UNLISTED_CORE_FEATURES = {V6, V7}
DUAL_ISSUE_CORES = ("cortex-m7", "cortex-m85")
# The features that each value of `InstructionSet.extension` adds to a core.
EXTENSION_FEATURES: dict[str | None, set[str]] = {"dsp": {DSP}, "mve": {DSP, HELIUM}}
# The features that an object file requires, keyed by its Tag_CPU_arch as readelf prints it.
CPU_ARCH_TAG_FEATURES = {
    "v6-M": {V6},
    "v6S-M": {V6},
    "v7": {V7},
    "v7E-M": {V7, DSP},
    "v8-M.baseline": {V8_BASE},
    "v8-M.mainline": {V8_MAIN},
    "v8.1-M.mainline": {V8_1},
}
# The TARGET_ARCH value in the Makefile of TFLite Micro (TFLM), for a core without its optional extensions. A core is
# listed only if that value differs from the core's name.
BASELINE_TARGET_ARCHS = {
    "cortex-m1": "cortex-m0",
    "cortex-m23": "cortex-m0",
    "cortex-m33": "cortex-m33+nodsp",
    "cortex-m35p": "cortex-m33+nodsp",
    "cortex-m55": "cortex-m55+nodsp+nofp",
    "cortex-m85": "cortex-m55+nodsp+nofp",
}


@dataclass(frozen=True)
class CoreRequirements:
    features: set[str]
    # Whether the code uses the hard-float calling convention.
    hard_float: bool


def get_core_features(cpu: str, extension: str | None) -> set[str]:
    return CORE_FEATURES.get(cpu, UNLISTED_CORE_FEATURES) | EXTENSION_FEATURES.get(extension, set())


def select_tflm_target_arch(board: Board, extension: str | None) -> str:
    """Return TFLM's TARGET_ARCH for `board`. The result requires an FPU only if `board.hard_float` is set."""
    features = EXTENSION_FEATURES.get(extension, set())
    if HELIUM in features:
        return "cortex-m55" if board.hard_float else "cortex-m55+nofp"
    if DSP in features and board.cpu in BASELINE_TARGET_ARCHS:
        # The Makefile has no Armv8-M target with DSP and without an FPU.
        return "cortex-m4"
    return BASELINE_TARGET_ARCHS.get(board.cpu, board.cpu if board.cpu in CORE_FEATURES else "cortex-m3")


def read_core_requirements(library: Path) -> CoreRequirements:
    """Return the combined requirements of all objects in `library`, from their Arm build attributes."""
    readelf_output = run_tool([find_tool("arm-none-eabi-readelf"), "--arch-specific", library])
    # Split the output by object file. In each object, Tag_CPU_arch precedes the other tags that are read here.
    object_texts = re.split(r"(?=Tag_CPU_arch:)", readelf_output)[1:]
    object_tags = [dict(re.findall(r"Tag_(\w+): (.+)", text)) for text in object_texts]
    return CoreRequirements(
        features={feature for tags in object_tags for feature in _get_required_features(tags)},
        hard_float=any(tags.get("ABI_VFP_args") == "VFP registers" for tags in object_tags),
    )


def _get_required_features(tags: dict[str, str]) -> set[str]:
    if tags.get("CPU_arch_profile") != "Microcontroller":
        return {"a core that is not a Cortex-M"}
    cpu_arch = tags["CPU_arch"]
    features = set(CPU_ARCH_TAG_FEATURES.get(cpu_arch, {cpu_arch}))
    if "DSP_extension" in tags:
        features.add(DSP)
    if "MVE_arch" in tags:
        features.add(HELIUM)
    if fp_arch := tags.get("FP_arch"):
        features.add(FPU)
        if "ARMv8" in fp_arch:
            features.add(FPV5)
        if tags.get("ABI_HardFP_use") != "SP only":
            features.add(DOUBLE)
    return features
