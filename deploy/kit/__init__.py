"""A kit: the one archive that turns a board into a device."""
