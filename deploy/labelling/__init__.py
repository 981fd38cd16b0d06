"""The labelling page: which row comes next, what the labels teach, and where they are kept."""
