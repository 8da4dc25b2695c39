"""The HTTP routes, each a thin translation to the front's requests."""
