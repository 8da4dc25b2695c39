"""The routes for embeddings, reranking and classification, in the shapes that vLLM has."""
