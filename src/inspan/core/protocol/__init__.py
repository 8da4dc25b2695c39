"""What the front, the engine and the workers say to each other."""
