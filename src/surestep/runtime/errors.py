"""Errors that keep their type on their way to other ranks."""


class DamagedFile(ValueError):
    """A checkpoint that is not as it was written, so that an earlier one may take its place."""
