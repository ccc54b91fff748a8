"""The built-in dataset: the UCI handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, 1998)."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

# The dataset's pixel values are in 0..16.
MAX_PIXEL_VALUE = 16


def write_digits(output_directory: Path) -> Path:
    """Write the 8 x 8 images as PNG files in one subdirectory per digit, and return `output_directory`."""
    digits = load_digits()
    for index, (image, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = output_directory / str(digit) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.round(image * 255 / MAX_PIXEL_VALUE).astype(np.uint8)).save(path)
    return output_directory
