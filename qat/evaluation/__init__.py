"""Evaluates an exported model on labeled images, and prints the results. PyTorch is not imported."""
