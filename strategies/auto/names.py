"""What a model offers as a prior: its prompt, or the classes' names as it embeds them."""

import re
from dataclasses import dataclass, field

import numpy as np

from fewfed.common.models.embedder import Embedder
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.model import NONE

_JOINTS = re.compile(r"_+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


@dataclass(frozen=True)
class Member:
    """One model of an ensemble, or the only one."""

    prompted: bool = False
    names: np.ndarray = field(default_factory=lambda: NONE)  # [classes, width]
    ref: ModelRef | None = None  # by default, the run's

    @classmethod
    def of(cls, encoder: Encoder, ref: ModelRef | None = None) -> "Member":
        task = encoder.task
        return cls(task.prompted, embedded_names(encoder) if task.names and not task.prompted else NONE, ref)


def in_words(name: str) -> str:
    """Splits snake_case and camelCase. What has spaces is already a phrase."""
    return name if " " in name.strip() else _JOINTS.sub(" ", name).strip().lower()


def embedded_names(encoder: Encoder) -> np.ndarray:
    """Each class's mean over its phrases. A prompt's words say less."""
    task = encoder.task
    phrases = [[name, *words] if task.template else words for name, words in task.labels.items()]
    vectors = Embedder(encoder).names([in_words(phrase) for own in phrases for phrase in own]).astype(float)
    ends = np.cumsum([len(own) for own in phrases])
    return np.stack([own.mean(axis=0) for own in np.split(vectors, ends[:-1])])
