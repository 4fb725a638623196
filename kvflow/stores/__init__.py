"""The tiers that are addressed by key. They know no request."""
