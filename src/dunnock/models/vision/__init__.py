"""Vision towers, which turn a picture into embeddings for a language model."""
