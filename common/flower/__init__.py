"""All that is specific to Flower's version."""
