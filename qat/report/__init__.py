"""The HTML report of a training run or an evaluation."""
