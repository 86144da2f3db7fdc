"""Derivatives of a function by its inputs."""
