"""Randomness that depends on named things alone, never on what was drawn before."""

import hashlib
import json

import numpy as np


def seed_of(*parts: object) -> int:
    """A 63-bit seed from JSON values, the same in every process."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8]) >> 1


def generator(*parts: object) -> np.random.Generator:
    return np.random.default_rng(seed_of(*parts))


def sample(total: int, wanted: int | None, seed: int, purpose: str) -> list[int]:
    """Positions of a seeded sample in file order; all of them if fewer than `wanted`."""
    return sorted(generator(seed, purpose).permutation(total)[:wanted].tolist())
