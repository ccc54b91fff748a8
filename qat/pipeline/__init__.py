"""The sequence of steps behind `qat train`, `qat pretrain` and `qat eval`."""
