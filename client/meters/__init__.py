"""What a device measures of itself, and the limits that it works within."""
