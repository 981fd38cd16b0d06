"""Emulated devices, and the rows that they are dealt."""
