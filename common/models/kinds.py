"""From a model's files to the encoder that runs them."""

from pkgutil import resolve_name

from fewfed.common.errors import InputError, listed
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import Task, Tune

# Named as text, so that a back end is imported only when one of its models is built.
BACKENDS = {"torch": "fewfed.common.backends.torch.build:build_classifier"}


def build_encoder(source: Source, task: Task, tune: Tune, seed: int = 0) -> Encoder:
    """`seed` initialises a built-in network."""
    if source.backend not in BACKENDS:
        raise InputError(
            f"The model runs on {source.backend!r}, and this version of fewfed has only {listed(BACKENDS)}. "
            "Install the version that trained it."
        )
    return resolve_name(BACKENDS[source.backend])(source, task, tune, seed)


def sentence_encoder(source: Source, task: Task) -> Encoder:
    """A model whose features are one vector for the task's columns."""
    return build_encoder(source, task.model_copy(update={"prompt": False}), Tune(rule="head"))
