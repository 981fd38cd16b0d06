"""Which examples get pseudo labels."""
