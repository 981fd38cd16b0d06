"""What `--output` may replace, and how it is written."""

import errno
import hashlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fewfed.common.errors import InputError

_MARK = "user.fewfed.sha256"


def check_output(
    output: Path | None,
    source: str | None = None,
    *,
    overwrite: bool = False,
    is_own: Callable[[Path], bool] = lambda _: False,
) -> None:
    """A file is replaced only if it is empty, is the command's own earlier output, or the user says so."""
    if output is None or _is_stream(output):
        return
    if output.is_dir() or not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        remedy = "Give --output a file in a folder that this user can write to."
        raise InputError(f"Cannot write {output}. {remedy}")
    if not output.exists():
        return
    if source and Path(source).exists() and output.samefile(source):
        raise InputError(f"--output would overwrite the input {source}. Name another file.")
    if not (overwrite or not output.stat().st_size or is_own(output)):
        remedy = "Name another file, or add --overwrite."
        raise InputError(f"{output} exists, and may hold data or labels of yours. {remedy}")


def write_output(text: str, output: Path | None, encoding: str = "utf-8") -> None:
    try:
        content = text.encode(encoding)
    except (LookupError, UnicodeError):
        raise InputError(f"These rows cannot be written as {encoding}. Leave --encoding out.") from None
    if output is None:
        sys.stdout.buffer.write(content)
    elif _is_stream(output):
        output.write_bytes(content)
    else:
        from fewfed.common.files import write_atomically  # late, since `--help` should not wait for numpy

        mode = output.stat().st_mode & 0o777 if output.exists() else 0o666
        write_atomically(output.resolve(), content, mode)


def _is_stream(output: Path) -> bool:
    return output.is_fifo() or output.is_char_device()


def write_predictions(text: str, output: Path | None) -> None:
    """The file is marked with its digest, which shows later that nobody has typed anything into it."""
    write_output(text, output)
    if output and output.is_file() and sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(output, _MARK, hashlib.sha256(text.encode()).digest())


def holds_predictions(output: Path) -> bool:
    return _is_unedited(output, rb",prediction,confidence,unfamiliar(,prediction_\d+,confidence_\d+)*\n")


def holds_audit(output: Path) -> bool:
    return _is_unedited(output, rb",suggested,doubt\n")


def _is_unedited(output: Path, header_end: bytes) -> bool:
    """Where the file system keeps no marks, only the header can tell."""
    with output.open("rb") as file:
        if sys.platform == "linux":
            try:
                return os.getxattr(output, _MARK) == hashlib.file_digest(file, "sha256").digest()
            except OSError as error:
                if error.errno != errno.ENOTSUP:
                    return False
        return bool(re.search(header_end, file.readline()))
