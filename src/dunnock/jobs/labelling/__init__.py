"""Answering one prompt for each row of a table."""
