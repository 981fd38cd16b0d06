"""SHIM."""

from fewfed.common.stats.measures import *  # noqa: F403
