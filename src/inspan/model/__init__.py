"""One generic decoder, built from a ModelSpec."""
