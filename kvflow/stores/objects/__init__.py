"""S3 and shared folders: pages packed into large objects. docs/shared-stores.md has the format."""
