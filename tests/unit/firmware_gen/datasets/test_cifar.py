import pickle

import pytest

from firmware_gen.imaging.preprocessing import decode_image
from firmware_gen.utils.errors import InputError
from tests.support.datasets import (
    CIFAR_CLASS_INDICES,
    CIFAR_FILE_NAMES,
    CIFAR_PIXELS,
    build_cifar_members,
    list_images,
    write_tar,
)


@pytest.mark.parametrize("variant", CIFAR_FILE_NAMES)
def test_batches_are_converted_to_labeled_images(variant, tmp_path):
    images = list_images(write_tar(tmp_path / "cifar.tar.gz", build_cifar_members(variant)))
    actual = [(image.split, image.label, decode_image(image.path).transpose(2, 0, 1).tobytes()) for image in images]
    expected = [
        (split, ("cat", "dog")[class_index], pixels.tobytes())
        for split in ("train", "test")
        for class_index, pixels in zip(CIFAR_CLASS_INDICES, CIFAR_PIXELS, strict=True)
    ]
    assert sorted(actual) == sorted(expected)


def test_pickled_batch_cannot_execute_code(tmp_path):
    marker = tmp_path / "executed"

    class FileCreator:
        def __reduce__(self):
            return open, (str(marker), "w")

    members = build_cifar_members("10-python") | {"cifar-10-python/test_batch": pickle.dumps(FileCreator())}
    with pytest.raises(InputError, match="code from an archive is never executed"):
        list_images(write_tar(tmp_path / "cifar.tar.gz", members))
    assert not marker.exists()
