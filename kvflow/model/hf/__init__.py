"""Reads a Hugging Face config as a list of cache shapes, with neither torch nor transformers."""
