class CommandError(Exception):
    """A mistake in the command's input, told to the user in one line."""
