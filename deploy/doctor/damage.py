"""Finding damaged files. Each sentence names one, and the remedy."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fewfed.common.errors import DamagedError, InputError
from fewfed.common.files import reading

Check = Callable[[], object]


def require_sound(damage: Iterable[str]) -> None:
    if found := "\n".join(damage):
        raise DamagedError(found)


def failures(checks: Iterable[Check]) -> Iterator[str]:
    for check in checks:
        try:
            check()
        except InputError as error:
            yield str(error)


def unparsed(path: Path | None, parse: Callable[[bytes], object], remedy: str) -> Iterator[str]:
    def check() -> None:
        if path:
            with reading(path, remedy):
                parse(path.read_bytes())

    return failures([check])
