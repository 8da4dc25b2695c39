"""Admitting requests, and turning the engine's tokens into text."""
