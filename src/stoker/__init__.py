"""stoker: managed jobs from SkyPilot task files."""

__version__ = "0.1.0"
