"""Quantizing with a text: the model runs on it, and each matrix is rounded for its inputs."""
