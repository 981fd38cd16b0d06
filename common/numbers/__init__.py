"""Classifiers of vectors and series."""
