"""Splitting a batch, reading what its loss counts, and weighting the parts."""
