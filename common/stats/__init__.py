"""Arithmetic in numpy, for both sides."""
