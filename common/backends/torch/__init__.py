"""Models on torch, which training by gradients needs."""
