"""What starts when and where."""
