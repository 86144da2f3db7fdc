"""A step's state dict: collecting it, and resuming from it."""
