"""The result type of `qat.api.predict`. It has its own module, so that the API can import it without the compiler."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Labelled:
    """The prediction for one image."""

    image: Path
    label: str
    # The probability of every class, in descending order.
    probabilities: dict[str, float]
    # The probability of `label` that the device computes, in steps of 0.0001. None unless the logits are 8-bit.
    probability: float | None
    # Whether the image is in distribution. None if the model has no out-of-distribution output.
    known: bool | None
    # Whether the image is not out of distribution, and `probability` reaches any stored threshold of its class.
    accepted: bool
