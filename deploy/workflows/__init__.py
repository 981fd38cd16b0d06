"""One module for each command that is more than a run."""
