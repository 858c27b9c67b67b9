"""The short way in: `LLM` and `AsyncLLM`."""
