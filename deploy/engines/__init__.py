"""What stands behind the Flower grid that the driver sees."""
