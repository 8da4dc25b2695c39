"""Attention. `paged` has the contract, and joins the other files' kernels."""
