"""The routes for vectors, labels and scores."""
