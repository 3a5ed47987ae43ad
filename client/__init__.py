"""The user's operations, and the SDK over them."""
