"""Reading a checkpoint's settings and tensors into blocks."""
