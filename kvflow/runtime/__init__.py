"""The private machinery under the manager: requests, admission and tiers."""
