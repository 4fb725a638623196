"""Moves bytes between devices and stores. Knows no request."""
