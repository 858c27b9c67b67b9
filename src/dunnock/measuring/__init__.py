"""Measuring a model's speed and perplexity."""
