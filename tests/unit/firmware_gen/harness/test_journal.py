"""`verify --resume` reuses only those results that the same inputs produced."""

from types import SimpleNamespace

import pytest

from firmware_gen.harness.journal import Journal
from firmware_gen.harness.samples import Sample
from firmware_gen.model.model import Model
from tests.support.small_models import build_small_model


@pytest.mark.parametrize("options", [{"resize": "crop"}, {"normalize": "0:1"}], ids=str)
def test_key_depends_on_the_preprocessing(options, tmp_path):
    content = build_small_model().content

    def compute_key(**overrides):
        # The host prepares the images, so the preprocessing need not change the binary.
        firmware = SimpleNamespace(model=Model(content, **overrides), binary=tmp_path / "firmware.elf")
        return Journal(firmware, [Sample(0)], None).key

    assert compute_key(**options) == compute_key(**options) != compute_key()
