"""Indexed attention: a small indexer selects, for each token, the keys that attention reads."""
