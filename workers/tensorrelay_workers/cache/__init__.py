"""The kernel cache: keys, tiers and leases."""
