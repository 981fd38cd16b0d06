"""The moment head: a classifier on frozen features, fitted in closed form from sums over examples."""
