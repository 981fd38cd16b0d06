"""A run's folder, checkpoint, costs and scores."""
