"""Kernels in C, compiled for the host on first use. Activations are always float32."""
