"""LoRA adapters: reading either format, and fitting it to a network's linear layers."""
