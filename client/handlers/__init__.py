"""What a device can be asked to do. Only numbers come back."""
