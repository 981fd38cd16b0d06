"""Sums of what a device's model meets in service: how they are made, kept and sent."""
