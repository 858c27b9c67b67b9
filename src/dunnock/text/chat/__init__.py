"""From a conversation to a prompt, and from an answer to its reasoning, text and tool calls."""
