"""Structured output. Nothing imports llguidance until the first grammar comes."""
