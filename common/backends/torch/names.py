"""Our own names for a model's tensors, which decide their order in a flat vector and their keys in a file."""

import re

# The kit for a TX2 has transformers 5.5, which names these families' parts differently.
_ATTENTION = {
    r"attention\.attention\.query": "attention.q_proj",
    r"attention\.attention\.key": "attention.k_proj",
    r"attention\.attention\.value": "attention.v_proj",
    r"attention\.output\.dense": "attention.o_proj",
}
_RENAMED = {
    "dinov2": _ATTENTION,
    "vit": {
        **_ATTENTION,
        r"encoder\.layer\.": "layers.",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
    },
}


def own_name(name: str, family: str | None) -> str:
    """From any version's name for a tensor, or from ours."""
    for theirs, ours in _RENAMED.get(family or "", {}).items():
        name = re.sub(theirs, ours, name)
    return name
