"""Mamba-2. `mixer` has the contract, and joins the other files' operations."""
