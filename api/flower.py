"""fewfed's strategies, for a Flower app of your own. The names in `__all__` are public.

Before each round, a strategy waits up to `wait_s` for `min_available_nodes`, and then raises `RunError`.
After it, a `fraction_evaluate` of the nodes evaluate, if their ClientApp has a handler for that.
"""

from fewfed.strategies.flower.public import FedPA, Life, StatusAware, posterior_update

__all__ = ["FedPA", "Life", "StatusAware", "posterior_update"]
