"""fewfed's strategies, for a Flower app of your own. The names in `__all__` are public."""

from fewfed.strategies.public.fedpa import FedPA, posterior_update
from fewfed.strategies.public.life import Life
from fewfed.strategies.public.status import StatusAware

__all__ = ["FedPA", "Life", "StatusAware", "posterior_update"]
