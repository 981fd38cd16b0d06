"""The server's dealings with devices."""
