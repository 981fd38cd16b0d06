"""(FL)² and its baselines."""
