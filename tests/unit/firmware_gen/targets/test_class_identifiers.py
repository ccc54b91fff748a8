"""The names of the class enumerators in `model.h`."""

import re

import numpy as np

from firmware_gen.targets.class_identifiers import make_class_identifiers


def test_identifiers_are_readable():
    labels = ["Early blight", "crème brûlée", "Größe", "晚疫病", "7up", "a-b", "A B", "a_b_5"]
    expected = ["EARLY_BLIGHT", "CREME_BRULEE", "GROSSE", "3", "7UP", "A_B_5_5", "A_B_6", "A_B_5"]
    assert make_class_identifiers(labels) == expected


def test_identifiers_are_valid_and_unique_for_any_labels():
    rng, fragments = np.random.default_rng(0), [*"aA_012 é晚\n", "*/", "x" * 60]
    for _ in range(300):
        labels = ["".join(rng.choice(fragments, rng.integers(0, 4))) for _ in range(12)]
        identifiers = make_class_identifiers(labels)
        assert len(set(identifiers)) == len(labels)
        assert all(re.fullmatch(r"[A-Z0-9]+(_[A-Z0-9]+)*", identifier) for identifier in identifiers)
