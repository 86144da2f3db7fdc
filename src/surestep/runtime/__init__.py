"""Devices, precision flags, collectives and private torch APIs."""
