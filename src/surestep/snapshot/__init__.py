"""Copies of what a pass may change, and the way back to them."""
