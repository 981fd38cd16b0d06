"""The command line, which alone parses and prints."""
