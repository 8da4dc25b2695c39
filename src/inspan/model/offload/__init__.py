"""Weights that lie in host memory, and reach the card as a step needs them."""
