"""Examples that arrive over time, of which a device can store a few."""
