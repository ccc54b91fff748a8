"""Utilities that are independent of models and images: errors, terminal output, external tools and directories."""
