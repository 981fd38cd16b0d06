"""The operator's side of a real fleet."""
