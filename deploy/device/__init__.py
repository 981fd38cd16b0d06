"""The commands that a device's owner runs on it."""
