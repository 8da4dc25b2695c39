"""Calling a running server, for `chat` and `bench`."""
