"""Batch jobs over files of requests or texts, on one machine or on Ray."""
