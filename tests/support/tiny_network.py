"""A two-layer classifier for end-to-end tests that do not depend on the architecture. It exports and builds quickly."""

from torch import nn

# Training settings with which this network learns the synthetic images of `tests.support.images.write_images`.
TINY_RECIPE = {
    "model": f"{__name__}:build_two_layer_network",
    "size": 8,
    "epochs": 25,
    "qat_epochs": 0,
    "batch_size": 8,
    "learning_rate": 0.05,
}


def build_two_layer_network(class_count):
    """Return a CNN with one convolution and a randomly initialized classifier, for training with TINY_RECIPE."""
    layers = nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, class_count))
