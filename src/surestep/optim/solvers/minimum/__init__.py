"""The one test of a minimum, which runs where a search can find no lower loss."""
