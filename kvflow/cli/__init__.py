"""The `kvflow` command."""
