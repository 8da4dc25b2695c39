"""Quantised matrices: the one layout that every file format becomes, and its kernels."""
