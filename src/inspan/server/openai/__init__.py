"""The OpenAI protocol, with the fields that vLLM adds to it."""
