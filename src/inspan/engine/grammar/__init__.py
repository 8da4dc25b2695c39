"""Structured output. Only `sources` and `matcher` import llguidance, on the first grammar."""
