"""Requests for embeddings and scores: their texts, and what becomes of the vectors."""
