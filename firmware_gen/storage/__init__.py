"""Persistent files: atomic writes, format versions and migrations, and the files that accompany a model."""
