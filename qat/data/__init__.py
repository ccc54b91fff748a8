"""Training data: dataset checks, splitting, the pixel cache, batching and augmentation."""
