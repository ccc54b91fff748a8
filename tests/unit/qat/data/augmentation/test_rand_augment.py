import pytest
import torch
from torch.nn import functional

from qat.data.augmentation import color_operations, rand_augment
from qat.runs.recipe import Augmentation


def test_each_image_gets_one_of_14_equally_likely_operations_with_a_random_sign(monkeypatch):
    torch.manual_seed(0)
    markers = [lambda images, magnitude, index=index: images + index * magnitude for index in range(1, 9)]
    monkeypatch.setattr(rand_augment, "COLOR_OPERATIONS", markers)
    augmentation, images = (
        Augmentation(rand_augment_operations=1, rand_augment_magnitude=0.5),
        torch.zeros(705, 1, 1, 1),
    )
    (operation,) = rand_augment.sample_operations(705, augmentation, images.device)
    operation.apply_color_operations(images)
    transforms, color_markers = operation.compute_affine_transforms(1), (2 * images).flatten().long()
    is_geometric = (transforms - torch.eye(3)).abs().amax((1, 2)) > 1e-5
    assert not color_markers[is_geometric].any()
    assert color_markers[~is_geometric].abs().bincount().tolist() == pytest.approx([705 / 14] * 9, abs=2)
    assert len(color_markers.unique()) == 17
    assert len(transforms[is_geometric].unique(dim=0)) == 10
    assert transforms[:, :2, 2].aminmax() == pytest.approx((-0.45, 0.45))


def test_negative_sharpness_blends_with_a_box_blur():
    images = 255 * torch.rand(2, 5, 7, 3, generator=torch.Generator().manual_seed(0))
    blurred = functional.avg_pool2d(images.movedim(3, 1), 3, 1, 1, count_include_pad=False).movedim(1, 3)
    result = color_operations.adjust_sharpness(images, torch.full((2, 1, 1, 1), -1.0))
    assert torch.allclose(result, images.lerp(blurred, 0.9), atol=0.001)
