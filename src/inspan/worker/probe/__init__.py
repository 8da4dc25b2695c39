"""Describing a device and trying it, for `doctor`, for the ladder and for a worker."""
