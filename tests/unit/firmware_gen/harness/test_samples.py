"""The selection of the inputs that `firmware_gen verify` sends to the device."""

import pytest

from firmware_gen.harness.samples import SampleSelection, select_samples
from firmware_gen.utils.errors import InputError
from tests.support.firmware import get_small_firmware
from tests.support.images import write_images


@pytest.fixture
def firmware(tmp_path_factory):
    return get_small_firmware("host", tmp_path_factory)


def test_limited_selection_alternates_between_classes(firmware, tmp_path):
    selection = SampleSelection(write_images(tmp_path / "images", ("blue", "red")), limit=6)
    # In the model's labels, blue has index 2 and red has index 0.
    assert [sample.true_class for sample in select_samples(firmware, selection).device_samples] == [2, 0] * 3


def test_class_that_the_model_lacks_is_rejected(firmware, tmp_path):
    with pytest.raises(InputError, match="no class named purple"):
        select_samples(firmware, SampleSelection(write_images(tmp_path / "images", ("purple",))))
