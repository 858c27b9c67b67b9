"""From final hidden states to vectors, labels and scores."""
