"""The process that owns a device: weights, cache tensors, graphs and sampling."""
