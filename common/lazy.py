"""A sequence whose items are fetched only when asked for, so that they need not all be in memory."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


class LazyMap(Sequence[Item]):
    def __init__(self, fetch: Callable[[Any], Item], keys: Any) -> None:
        self._fetch, self._keys = fetch, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, at: Any) -> Any:
        keys = self._keys[at]
        return list(map(self._fetch, keys)) if isinstance(at, slice) else self._fetch(keys)
