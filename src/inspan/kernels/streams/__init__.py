"""Several residual streams: adding to them, mixing a block's input from them, and their n-grams."""
