"""Limits the pixel count of an image file, to protect against decompression bombs.

Pillow's default limit rejects the 200-megapixel images of some phones, so MAX_PIXELS is higher. Pillow's limit is a
process-wide setting, and raising it even briefly would remove the protection from the application's other threads.
An image that Pillow rejects is therefore read again in a subprocess, in which the limit is MAX_PIXELS.

Pillow also warns about an image whose pixel count is above half of its limit. That warning is suppressed only while
this package reads an image, and only in the reading thread.
"""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import cast

from PIL import Image

from firmware_gen.utils.errors import InputError

MAX_PIXELS = 250_000_000

_is_warning_suppressed = ContextVar("is_warning_suppressed", default=False)


class PillowLimitError(InputError):
    """Pillow rejected an image because of `Image.MAX_IMAGE_PIXELS`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        # This error reaches the user only from the subprocess, where Pillow's limit is MAX_PIXELS.
        return f"{self.path} cannot be read as an image: {_describe_limit(MAX_PIXELS)}"


class _SuppressedWarningMeta(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_warning_suppressed.get() and issubclass(category, Image.DecompressionBombWarning)


class _SuppressedWarning(Warning, metaclass=_SuppressedWarningMeta):
    """A filter category that matches DecompressionBombWarning within `suppress_size_warning`, and nothing elsewhere."""


@contextmanager
def suppress_size_warning() -> Iterator[None]:
    """Ignore Pillow's DecompressionBombWarning in the current thread.

    `warnings.catch_warnings` is not thread-safe. This function instead adds one permanent filter. The filter's
    category matches only while the context variable `_is_warning_suppressed` is set.
    """
    # Python applies the first matching filter, so this filter must be first. Adding a filter makes Python repeat the
    # warnings that it has already shown, so the filter is added only if it is not already first.
    if [category for _, _, category, _, _ in warnings.filters[:1]] != [_SuppressedWarning]:
        warnings.filterwarnings("ignore", category=_SuppressedWarning)
    token = _is_warning_suppressed.set(True)
    try:
        yield
    finally:
        _is_warning_suppressed.reset(token)


def check_image_size(image: Image.Image) -> None:
    """Raise ValueError if `image` has more pixels than the limit for its format. `image` need not be decoded yet."""
    max_pixels = MAX_PIXELS
    if image.format == "AVIF" and Image.MAX_IMAGE_PIXELS:
        # Pillow limits its AVIF decoder to half of `Image.MAX_IMAGE_PIXELS`.
        max_pixels = min(MAX_PIXELS, Image.MAX_IMAGE_PIXELS // 2)
    if image.width * image.height > max_pixels:
        raise ValueError(_describe_limit(max_pixels))


def read_with_size_limit[Result](read_image: Callable[[], Result]) -> Result:
    """Return `read_image()`. If it raises PillowLimitError, call it again in a subprocess.

    `read_image` must be picklable.
    """
    try:
        return read_image()
    except PillowLimitError as error:
        path = error.path
    # Unlike multiprocessing, `subprocess` does not import the user's script, and works in a daemonic DataLoader worker.
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve_request; _serve_request()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                pickle.dump(read_image, process.stdin)
            result = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(f"{path} cannot be read as an image: the decoder process was terminated.") from error
    if isinstance(result, InputError):
        raise result
    return cast(Result, result)


def _serve_request() -> None:
    """Call the pickled function on stdin, and pickle its result or its InputError to stdout."""
    # Pillow rejects an image that has more than twice MAX_IMAGE_PIXELS.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    try:
        result = pickle.load(sys.stdin.buffer)()
    except InputError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


def _describe_limit(max_pixels: int) -> str:
    return f"it has more than {max_pixels:,} pixels, the limit for one image of its format."
