"""OpenAI's dialect: its fields, framing and errors."""
