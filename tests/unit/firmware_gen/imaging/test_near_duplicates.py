"""Near-duplicate detection matches resized and re-encoded copies at any contrast, but not distinct images."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from firmware_gen.imaging.near_duplicates import find_duplicate_pairs, find_originals
from tests.support.near_duplicates import (
    COPY_TRANSFORMS,
    IMAGE_SIZE,
    INSPECTION_BACKGROUNDS,
    encode_jpeg,
    generate_inspection_images,
    generate_textures,
    hash_images,
)


@pytest.mark.parametrize("transform", COPY_TRANSFORMS)
@pytest.mark.parametrize("amplitude", [5, 20, 100])
def test_copies_match_only_their_originals(amplitude, transform):
    originals = generate_textures(30, amplitude)
    original_hashes, copy_hashes = hash_images(originals), hash_images(map(COPY_TRANSFORMS[transform], originals))
    unrelated_hashes = hash_images(generate_textures(30, amplitude, seed=1))
    assert find_originals(copy_hashes + unrelated_hashes, original_hashes) == [*range(30)] + [None] * 30
    pairs = {tuple(sorted(pair)) for pair in find_duplicate_pairs(original_hashes + copy_hashes)}
    assert pairs == {(index, index + 30) for index in range(30)}


@pytest.mark.parametrize("background", INSPECTION_BACKGROUNDS)
def test_distinct_factory_inspection_images_are_not_duplicates(background):
    images = generate_inspection_images(60, INSPECTION_BACKGROUNDS[background], seed=0)
    assert list(find_duplicate_pairs(hash_images(images))) == []


def test_frames_of_moving_object_are_distinct_and_their_copies_match():
    generator, frames = np.random.default_rng(0), []
    for scene in generate_textures(5, 80):
        for angle, *offset in generator.uniform(-2, 2, (30, 3)).tolist():
            frame = scene.rotate(angle, Image.Resampling.BICUBIC, translate=offset)
            frames.append(frame.crop((8, 8, IMAGE_SIZE - 8, IMAGE_SIZE - 8)))
    image_hashes = hash_images(frames)
    assert len({index for pair in find_duplicate_pairs(image_hashes) for index in pair}) < 15
    assert sum(index is not None for index in find_originals(image_hashes[::2], image_hashes[1::2])) <= 2
    assert find_originals(hash_images(map(COPY_TRANSFORMS["half"], frames)), image_hashes) == [*range(150)]


def test_frames_of_fixed_camera_match_only_if_identical():
    generator = np.random.default_rng(0)
    scene = generator.integers(20, 230, (40, 40, 3))
    image_hashes = hash_images((scene + generator.integers(-5, 6, scene.shape)).astype(np.uint8) for _ in range(12))
    assert find_originals(image_hashes[8:], image_hashes[:10]) == [8, 9, None, None]


def test_small_defect_distinguishes_two_images():
    (image,) = generate_textures(1, 40)
    defective_image = image.copy()
    ImageDraw.Draw(defective_image).ellipse([58, 58, 62, 62], "black")
    assert list(find_duplicate_pairs(hash_images([image, defective_image]))) == []


def test_jpeg_encodings_of_one_scene_form_one_group_of_duplicates():
    scene, *other_images = generate_textures(60, 80)
    encodings = [encode_jpeg(scene, quality) for quality in range(70, 85)]
    pairs = np.array(list(find_duplicate_pairs(hash_images(encodings + other_images))))
    _, component_ids = connected_components(coo_array((np.ones(len(pairs)), pairs.T), (74, 74)), directed=False)
    assert component_ids.tolist() == [0] * 15 + [*range(1, 60)]


def test_uniform_images_match_only_if_their_pixels_are_identical():
    image_hashes = hash_images(Image.new("RGB", (20, 20), (level,) * 3) for level in (0, 1, 0))
    assert list(find_duplicate_pairs(image_hashes)) == [(0, 2)]
    assert find_originals(image_hashes, image_hashes[:1]) == [0, None, 0]
