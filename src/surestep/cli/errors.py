class CommandError(Exception):
    """A mistake in the command's input, shown to the user in one line."""
