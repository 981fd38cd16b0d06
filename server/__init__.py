"""The driver, its checkpoint and the run folder. Private: any release may change it."""
