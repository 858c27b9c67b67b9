"""Fast inference for small language models, in pure Python."""
