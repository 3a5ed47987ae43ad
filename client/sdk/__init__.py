"""The Python SDK. `stoker` and `stoker.jobs` are its public faces."""
