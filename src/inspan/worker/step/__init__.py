"""One step on one rank, from a plan to its tokens."""
