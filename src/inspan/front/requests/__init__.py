"""From what a caller asks for to a checked request, and from its tokens to text."""
