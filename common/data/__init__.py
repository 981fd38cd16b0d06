"""Data files, and the examples read from them."""
