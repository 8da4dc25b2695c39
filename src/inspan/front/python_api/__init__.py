"""`LLM`, and what it returns."""
