"""Memory, copies and fences: on a GPU, on the cpu, or with no bytes at all."""
