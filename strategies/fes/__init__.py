"""FeS: paced pseudo labels, and the heads around them."""
