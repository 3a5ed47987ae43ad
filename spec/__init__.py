"""Task and config files as typed, immutable values; statuses."""
