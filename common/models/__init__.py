"""What every kind of classifier shares."""
