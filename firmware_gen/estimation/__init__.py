"""Estimates a model's latency and memory usage on a board, without hardware."""
