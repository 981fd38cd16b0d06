"""The strategies that `fewfed.flower` offers to other Flower apps."""
