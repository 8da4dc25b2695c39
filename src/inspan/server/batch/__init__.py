"""Answering a file in OpenAI's batch format, with the routes but without HTTP."""
