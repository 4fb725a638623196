"""`kvflow bench`."""
