"""Every stage and rule by name. A new one is a file and a line here, or an entry point of another package.

They are named as text so that a recipe can be checked without importing torch.
"""

from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from fewfed.common.errors import suggest

_METHOD = "fewfed.strategies.method"
_STREAM, _LOSSES = "fewfed.client.stream.rules", "fewfed.client.update.losses"
_STAGES = "opening", "gold", "pseudo", "closing", "alternate", "stream", "moments", "teaching"
_BUILT_IN: dict[str, dict[str, str | None]] = {  # None: its callers know it by name
    "stage": {name: f"{_METHOD}:{name}" for name in _STAGES} | dict.fromkeys(["heads", "levels"]),
    "keep": {
        "all": f"{_STREAM}:NEWEST",
        "representative": None,
        "valuable": f"{_STREAM}:VALUABLE",
        "reservoir": f"{_STREAM}:RESERVOIR",
        "fifo": f"{_STREAM}:NEWEST",
        "loss": f"{_STREAM}:LOSS",
        "gradient-norm": f"{_STREAM}:GRADIENT_NORM",
        "fedbalancer": f"{_STREAM}:FEDBALANCER",
        "sld": f"{_STREAM}:SLD",
    },
    "label": {
        "none": None,
        "top": "fewfed.client.label.rules:most_confident",
        "balanced": "fewfed.client.label.rules:by_quota",
        "fixed-threshold": None,
        "adaptive-threshold": "fewfed.client.label.rules:above_class_thresholds",
    },
    "loss": {
        "plain": f"{_LOSSES}:Plain",
        "sharpness": f"{_LOSSES}:Sharpness",
        "mixup": f"{_LOSSES}:Mixup",
        "fedmatch": f"{_LOSSES}:FedMatchLoss",
        "fedcon": f"{_LOSSES}:FedCon",
        "maml": "fewfed.client.update.meta:Maml",
        "protonet": "fewfed.client.update.meta:ProtoNet",
    },
    "merge": {
        "mean": "fewfed.strategies.core.merge:weighted_mean",
        "median": "fewfed.strategies.core.merge:median",
        "trimmed": "fewfed.strategies.core.merge:trimmed_mean",
    },
}
_OPEN = ("label", "merge")  # plain functions of arrays, so their signatures can be public


def built_in(kind: str) -> list[str]:
    return list(_BUILT_IN[kind])


def checked(kind: str, name: str) -> str:
    if name not in _BUILT_IN[kind] and name not in _known(kind):
        what, advice = "stage" if kind == "stage" else "rule", suggest(name, _known(kind))
        raise ValueError(f"there is no {what} {name!r}. {advice.removesuffix('.')}")
    return name


def all_checked(kind: str, names: list[str]) -> list[str]:
    return [checked(kind, name) for name in names]


@cache
def rule(kind: str, name: str) -> Any:
    return resolve_name(str(_BUILT_IN[kind].get(name) or _known(kind)[name]))


def _known(kind: str) -> dict[str, str | None]:
    installed = entry_points(group=f"fewfed.{kind}") if kind in _OPEN else ()
    return {each.name: each.value for each in installed} | _BUILT_IN[kind]
