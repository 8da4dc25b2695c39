"""Mixtures of experts. `experts` has the contract."""
