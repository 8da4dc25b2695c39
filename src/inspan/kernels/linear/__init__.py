"""Matrix products, with the activations that are fused into them."""
