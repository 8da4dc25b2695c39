"""One operation a file: its Triton kernel, its PyTorch reference and its tile table."""
