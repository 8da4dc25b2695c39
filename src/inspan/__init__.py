"""A fast LLM server for the GPUs that people own."""
