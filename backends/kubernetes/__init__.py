"""Runs each rank in a pod of its own."""
