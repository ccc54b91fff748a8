"""Splits the lowered operators into tiles, schedules their kernel calls, and allocates their buffers in one arena."""
