"""Checks that run before training: whether a network can be exported, and meets memory and latency limits."""
