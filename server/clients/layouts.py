"""The arrays that a reply may have. They follow from the run and the request, never from other replies."""

from collections.abc import Callable

from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.payload import Arrays
from fewfed.common.stats.moments import GROUPS, SPLITS
from fewfed.common.stats.sketch import RANK
from fewfed.strategies.core.exchange import Exchange

Layout = dict[str, tuple[int, ...]]  # each array's shape, by name


def layouts_of(
    setup: ClientConfig, width_at: Callable[[int | None], int], exchange: Exchange, name: str
) -> list[Layout]:
    """`width_at` gives the number of features at a level."""
    verb, sent, asked = exchange.verb, exchange.arrays_for(name), dict(exchange.shapes_for(name))
    classes, width = len(setup.task.classes), width_at(exchange.fields_for(name).get("level"))
    gradient = {
        "gradient": (classes * (width + 1),) if setup.keep.gradient == "head" else sent["weights"].shape
    }
    if verb == "sums":
        return [{"count": (1,)}, *_moments(sent, classes, width, prompted=setup.task.prompted)]
    if verb == "centre":
        by_class: Layout = {"counts": (classes,), "features": (classes, width)}
        gold = {f"gold_{key}": shape for key, shape in by_class.items()}
        return [by_class | gold | {"logits": (classes, classes), "squares": (width,)}]
    if verb == "sketch":
        return [{"sketch": (width, min(width, RANK))}]
    if verb == "foresee":
        return [gradient]
    layouts = [asked]
    if verb in ("train", "rehearse"):
        # With nothing to learn from, a device returns the whole model as it came.
        layouts += [asked | {key: sent[key].shape for key in ("statistics", "input_scale") if key in sent}]
        layouts += [asked | {"signature": (setup.task.outputs,)}] * (setup.update.loss == "fedmatch")
    if verb in ("listen", "rehearse"):  # with a gradient if there were arrivals
        return [each | {"velocities": (classes,)} | more for each in layouts for more in ({}, gradient)]
    return layouts


def _moments(sent: Arrays, classes: int, width: int, *, prompted: bool) -> list[Layout]:
    """As `common.moments.sums` gives them: without gold labels, and with."""
    if "projection" not in sent:
        raw: Layout = {"count": (1,), "labelled": (1,), "sum": (width,), "scatter": (_triangle(width),)}
        return [raw | ({"z": (classes,)} if prompted else {})]
    width = sent["projection"].shape[1]
    rows, scatter = (classes, width + classes + 1), _triangle(width)
    soft: Layout = {"count": (1,), "scatter": (scatter,), "soft": (SPLITS, *rows)}
    gold: Layout = {"gold": (GROUPS, *rows), "gold_scatter": (GROUPS, scatter)}
    if "candidates" in sent:
        scores = tuple(len(sent[key]) for key in ("candidates", "scales", "prompt_weights"))
        gold |= {"scored": (1,), "log_likelihood": scores, "hits": scores}
    return [soft, soft | gold]


def _triangle(size: int) -> int:
    return size * (size + 1) // 2
