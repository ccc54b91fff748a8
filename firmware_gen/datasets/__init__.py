"""Reads image datasets from directories, CSV files, archives and downloads, and records each image's split."""
