"""Finding and opening a model, all but its weights."""
