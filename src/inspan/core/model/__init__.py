"""A model's structure, apart from any file format and from torch."""
