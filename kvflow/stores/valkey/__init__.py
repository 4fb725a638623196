"""The Valkey and Redis store."""
