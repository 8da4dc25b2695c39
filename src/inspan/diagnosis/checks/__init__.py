"""Judging what was read from a machine."""
