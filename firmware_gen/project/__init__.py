"""Writes a firmware directory, builds it, and opens an existing one."""
