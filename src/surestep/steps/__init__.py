"""The steps that run forward and backward themselves."""
