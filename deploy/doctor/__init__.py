"""`fewfed doctor`: what is wrong with this machine or its link, and the remedy."""
