"""Checks for mistakes that leave all numbers finite. None calls the loss function or changes a result."""
