"""The small networks that some families ship to guess their own next tokens."""
