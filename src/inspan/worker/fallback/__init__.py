"""Decoders without a built-in family: transformers' layers around our attention and cache."""
