"""A rank's way from the order to load to its first step."""
