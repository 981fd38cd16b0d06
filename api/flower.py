"""fewfed's strategies, for a Flower app of your own. The names in `__all__` are public."""

from fewfed.strategies.fedpa import FedPA, posterior_update

__all__ = ["FedPA", "posterior_update"]
