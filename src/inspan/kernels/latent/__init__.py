"""Latent attention: all heads read one vector a token, which is both their key and their value."""
