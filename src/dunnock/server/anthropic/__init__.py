"""Anthropic's dialect: its fields, framing and errors."""
