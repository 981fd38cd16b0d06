"""Stages as Flower strategies, and the arithmetic of merging. Private: any release may change it."""
