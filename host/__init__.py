"""This machine: paths, process identity and file watching."""
