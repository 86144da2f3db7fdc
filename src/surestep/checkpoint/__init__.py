"""Stored state: its names, its files, and matching it to a live run."""
