"""Continuous batching: requests, the scheduler, and the thread that steps it."""
