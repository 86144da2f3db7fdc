"""Norm, clipping and the non-finite guard."""
