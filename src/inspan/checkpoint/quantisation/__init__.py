"""Quantised checkpoints: the scheme that a config names, and the tensors that it calls for."""

from inspan.checkpoint.quantisation.matrices import (
    MATRIX_TENSORS,
    StoredMatrix,
    check_matrices,
    find_matrix,
)
from inspan.checkpoint.quantisation.schemes import is_quantised, read_scheme

__all__ = [
    "MATRIX_TENSORS",
    "StoredMatrix",
    "check_matrices",
    "find_matrix",
    "is_quantised",
    "read_scheme",
]
