"""Splits a batch into micro-batches, finds what each one's loss averages over, and weights them."""
