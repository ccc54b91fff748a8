"""Writes small synthetic image data sets."""

import numpy as np
from PIL import Image


def write_images(root, labels=("red", "green", "blue"), count=12, size=24, seed=0):
    """Write `count` images per label into class directories under `root`, and return `root`.

    Each image is smooth noise around a mean color that depends only on its label.
    """
    rng = np.random.default_rng(seed)
    for label in labels:
        mean_color = np.random.default_rng(list(label.encode())).uniform(40, 215, 3)
        (root / label).mkdir(parents=True)
        for index in range(count):
            noise = Image.fromarray((mean_color + rng.normal(0, 25, (6, 6, 3))).clip(0, 255).astype(np.uint8))
            noise.resize((size, size), Image.Resampling.BILINEAR).save(root / label / f"{index}.png")
    return root
