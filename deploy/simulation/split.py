"""Deal one file's examples out to emulated devices."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from fewfed.common.data.examples import Example, label_key
from fewfed.common.errors import InputError
from fewfed.common.protocol.payload import SERVER
from fewfed.common.recipe.schema import Split
from fewfed.common.seeds import generator

Pick = Callable[[Sequence[Example], int], list[int]]


def deal(
    examples: Sequence[Example],
    split: Split,
    seed: int,
    owners: Sequence[str] | None = None,
    pick: Pick | None = None,
) -> dict[str, list[Example]]:
    """Each device's examples, with every label that is not gold blanked.

    Gold rows are drawn first, so they do not depend on how the rows are then dealt.
    `owners` is the column that `split.by` names, and `pick` stands in for chance in choosing gold rows.
    """
    gold = _draw_gold(examples, split, seed, pick)
    at_server = sorted(gold) if split.labels_at == "server" else []
    rows = sorted(set(range(len(examples))) - set(at_server))
    shares = (
        _by_chance(examples, rows, gold, split, seed) if owners is None else _by_owner(rows, owners, split)
    )
    if at_server:
        shares[SERVER] = at_server
    return {
        name: [examples[row] if row in gold else Example(examples[row].inputs) for row in sorted(share)]
        for name, share in shares.items()
    }


def _draw_gold(examples: Sequence[Example], split: Split, seed: int, pick: Pick | None) -> set[int]:
    labelled = [row for row, example in enumerate(examples) if example.label is not None]
    if split.labels is None:
        return set(labelled)
    if split.labels > len(labelled):
        raise InputError(
            f"split.labels asks for {split.labels} labels, and the {len(examples)} rows in use have "
            f"{len(labelled)}. Lower split.labels, raise split.rows, or label more rows."
        )
    if pick:
        return {labelled[at] for at in pick([examples[row] for row in labelled], split.labels)}
    shuffled = generator(seed, "gold").permutation(labelled).tolist()
    if not split.balanced:
        return set(shuffled[: split.labels])
    gold: set[int] = set()
    classes = sorted({str(examples[row].label) for row in labelled})
    for name, seats in zip(classes, np.array_split(range(split.labels), len(classes) or 1), strict=False):
        members = [row for row in shuffled if examples[row].label == name]
        if len(members) < len(seats):
            raise InputError(
                f"split.balanced needs {len(seats)} labelled rows of class {name!r}, and there are "
                f"{len(members)}. Lower split.labels, or set balanced = false."
            )
        gold.update(members[: len(seats)])
    return gold


def _by_owner(rows: list[int], owners: Sequence[str], split: Split) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for row in rows:
        groups.setdefault(label_key(owners[row]), []).append(row)
    if "" in groups:
        raise InputError(
            f"{len(groups[''])} rows have nothing in the column {split.by!r}. Name their device."
        )
    if split.devices not in (None, len(groups)):
        raise InputError(
            f"The column {split.by!r} names {len(groups)} devices, and split.devices says {split.devices}. "
            "Remove split.devices or split.by."
        )
    shares: dict[str, list[int]] = {}
    for owner in sorted(groups):
        name = re.sub(r"[^\w-]+", "-", owner)[:40].strip("-") or "device"  # it becomes a folder's name
        while name in shares or name == SERVER:
            name += "_"
        shares[name] = groups[owner]
    return shares


def _by_chance(
    examples: Sequence[Example], rows: list[int], gold: set[int], split: Split, seed: int
) -> dict[str, list[int]]:
    count = split.devices or 1
    if count > len(rows):
        raise InputError(
            f"There are {len(rows)} rows for {count} devices. Lower split.devices, or give them more rows."
        )
    random = generator(seed, "deal")
    shuffled = random.permutation(rows).tolist()
    shares: list[list[int]] = [[] for _ in range(count)]
    if split.label_skew is not None:
        labelled = [row for row in shuffled if row in gold]
        bounds = np.rint(np.cumsum(random.dirichlet([split.label_skew] * count)) * len(labelled)).astype(int)
        shares = [labelled[start:end] for start, end in zip([0, *bounds[:-1]], bounds, strict=True)]
        shuffled = [row for row in shuffled if row not in gold]

    piles: dict[str, list[int]] = {}
    for row in shuffled:
        piles.setdefault(str(examples[row].label) if split.class_skew else "", []).append(row)
    stacks = [piles[name] for name in sorted(piles)]
    left = np.array([len(stack) for stack in stacks])
    mixes = random.dirichlet((split.class_skew or 1) * left / left.sum(), count) if stacks else np.empty(0)
    sizes = np.array([len(share) for share in shares])
    for _ in shuffled:
        device = int(sizes.argmin())
        odds = (mixes[device] + 1e-12) * (left > 0)
        pile = random.choice(len(stacks), p=odds / odds.sum()) if len(stacks) > 1 else 0
        shares[device].append(stacks[pile].pop())
        left[pile] -= 1
        sizes[device] += 1
    return {f"device-{at + 1:0{len(str(count))}}": share for at, share in enumerate(shares)}
