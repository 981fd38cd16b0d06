"""Models of several depths in one federation: LIFE, and its baselines."""
