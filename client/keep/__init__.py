"""Which unlabelled examples a device considers."""
