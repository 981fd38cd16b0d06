"""How a device's examples become an update."""
