"""Models that guess a sequence's next tokens, for the target to check."""
