"""What a device holds: its examples, where they come from, and its learning state."""
