"""Converts an execution plan to the symbols, initializers and tables that the C source templates use."""
