"""Writing a model as a GGUF file that llama.cpp also loads."""
