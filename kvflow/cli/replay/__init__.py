"""`kvflow replay`, and its readers of traces."""
