"""Backends. Each is found by name through the entry-point group `dunnock.backends`."""
