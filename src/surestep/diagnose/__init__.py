"""Replays that find out what went wrong."""
