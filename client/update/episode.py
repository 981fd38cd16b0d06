"""A batch as a small task: examples to adapt on, and others to be judged on."""

from collections import Counter
from collections.abc import Sequence

from fewfed.client.update.context import Labelled


def episode_of(examples: Sequence[Labelled], shots: int) -> tuple[list[Labelled], list[Labelled]]:
    """Support and query. The support has up to `shots` of each class, and at most half of its examples."""
    room = {
        label: min(shots, count // 2) for label, count in Counter(each.label for each in examples).items()
    }
    support: list[Labelled] = []
    query: list[Labelled] = []
    for example in examples:
        (support if room[example.label] > 0 else query).append(example)
        room[example.label] -= 1
    return support, query
