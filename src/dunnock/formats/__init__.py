"""Model files: GGUF, safetensors, quantized blocks and the Hub."""
