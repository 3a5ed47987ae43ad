"""The store: schema, transitions, queries, logs and snapshots."""
