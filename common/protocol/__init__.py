"""What travels between the server and a device."""
