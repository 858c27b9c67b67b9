"""The models on this machine: finding, naming, describing and removing them."""
