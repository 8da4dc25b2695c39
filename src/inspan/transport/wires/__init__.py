"""Moving bytes between two processes. Nothing in this package imports torch."""
