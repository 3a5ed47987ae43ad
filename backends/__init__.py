"""One adapter per kind of machine, and the runner."""
