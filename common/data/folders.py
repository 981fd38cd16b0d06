"""A folder of examples: an image, a text or a recording each, in a subfolder named after its class."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fewfed.common.data.cells import spelling
from fewfed.common.data.lines import lines_of
from fewfed.common.data.pictures import SUFFIXES
from fewfed.common.errors import InputError, listed

FILE = "file"  # the column that names a row's file
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
_NOT_IMAGES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".toml", ".xml", ".xmp", ".db", ".ini")
_ABOUT = re.compile(r"(read[ _-]?me([._-].*)?|licen[cs]e|copying|citation|changelog)(\.\w+)?", re.IGNORECASE)
_SPLIT = re.compile(
    r"(\w+[ _-])?((?P<train>train(ing)?)|(?P<test>test(ing)?)|(?P<val>val|valid|validation|dev|eval)|"
    r"(?P<pool>unlabell?ed))([ _-]?(set|data|images))?",
    re.IGNORECASE,
)


def folder_records(
    folder: Path, encoding: str, needed: Sequence[str], split: str
) -> tuple[list[tuple[int, dict[str, Any]]], list[str]]:
    """Numbered records, and a sentence on what was left out. A file outside any class has no label."""
    files = [path.relative_to(folder) for path in files_under(folder)]
    root, notes = _split_folder(folder, files, split)
    files = [file for file in files if file.is_relative_to(root)]
    pictures = {file for file in files if file.suffix.casefold() in SUFFIXES}
    about = {file for file in files if file not in pictures and _ABOUT.fullmatch(file.name)}
    texts = [file for file in files if file.suffix.casefold() == ".txt" and file not in about]
    asked = set(map(spelling, needed))
    if "image" in asked or ("text" not in asked and len(pictures) >= len(texts)):
        texts = []
    images = [file for file in files if file.suffix.casefold() not in _NOT_IMAGES and file not in about]
    if left := about | (pictures if texts else {file for file in files if file.suffix.casefold() == ".txt"}):
        kind = "texts" if texts else "images"
        notes.append(f"{folder} is read as {kind}, without {listed(sorted(left), 3)}.")
    records = []
    for file in texts or images:
        name, parts = file.as_posix(), file.relative_to(root).parts
        cells = {FILE: name, "text": "".join(lines_of(folder / file, encoding))} if texts else {"image": name}
        records.append({**cells, "label": parts[0] if len(parts) > 1 else ""})
    return list(enumerate(records, 1)), notes


def recordings_in(folder: Path, needed: Sequence[str], split: str) -> tuple[dict[str, str], list[str]] | None:
    """If it holds mostly tables: each with its subfolder's name, and a sentence on what was left out."""
    files = [path.relative_to(folder) for path in files_under(folder) if not _ABOUT.fullmatch(path.name)]
    tables = {file for file in files if file.name.casefold().removesuffix(".gz").endswith(_TABLES)}
    examples_asked = {"image", "text"} & set(map(spelling, needed))
    if 2 * len(tables) <= len(files) or (examples_asked and len(tables) < len(files)):
        return None
    root, notes = _split_folder(folder, files, split)
    if left := set(files) - tables:
        notes.append(f"{folder} is read as recordings, without {listed(sorted(left), 3)}.")
    parts = {file: file.relative_to(root).parts for file in sorted(tables) if file.is_relative_to(root)}
    return {file.as_posix(): own[0] if len(own) > 1 else "" for file, own in parts.items()}, notes


def _split_folder(folder: Path, files: Sequence[Path], split: str) -> tuple[Path, list[str]]:
    """`train/` or `test/`, if the folder is divided so. That takes two signs, as `train` may be a class."""
    tops = sorted({file.parts[0] for file in files if len(file.parts) > 1})
    named = {top: match for top in tops if (match := _SPLIT.fullmatch(top))}
    nested = any(len(file.parts) > 2 and file.parts[0] in named for file in files)
    kinds = {kind for match in named.values() for kind, word in match.groupdict().items() if word}
    if nested + (len(kinds) > 1) + (len(named) == len(tops)) < 2:
        return Path(), []
    wanted = ("test", "val") if split == "test" else ("train",)
    chosen = next((top for kind in wanted for top, match in named.items() if match[kind]), None)
    if chosen is None:
        raise InputError(
            f"{folder} is divided into {listed(tops)}, and has no {split!r}. "
            f"Name the one to read, such as {folder / next(iter(named))}."
        )
    others = sorted({file.parts[0] for file in files} - {chosen})
    return Path(chosen), [f"Of {folder}, {chosen!r} is read, and not {listed(others)}."] if others else []


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, unless they lead back up. Hidden files and a drive's own folders are left out."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:
            yield from files_under(path, above)
