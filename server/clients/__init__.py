"""A run's clients: reaching them, and checking their replies."""
