"""A store gives what was put in it, or names its file."""

import sqlite3
from contextlib import closing

import pytest

from fewfed import InputError
from fewfed.client.storage.store import Store
from fewfed.common.data.examples import Example

VERSION_1 = """
CREATE TABLE examples (id INTEGER PRIMARY KEY AUTOINCREMENT, cells TEXT NOT NULL, label TEXT);
CREATE INDEX by_label ON examples (label);
CREATE TABLE notes (name TEXT PRIMARY KEY, content BLOB NOT NULL);
INSERT INTO examples VALUES (3, '{"text": "fig"}', NULL), (7, '{"text": "a cat"}', 'animal'), (9, '{}', NULL);
DELETE FROM examples WHERE id = 9;
INSERT INTO notes VALUES ('stream', x'000102');
PRAGMA user_version = 1;"""
VERSION_2 = f"""{VERSION_1}
CREATE TABLE filed (id INTEGER PRIMARY KEY, key INTEGER, reading INTEGER, tag INTEGER, path TEXT);
CREATE TABLE answers (tag INTEGER PRIMARY KEY, label TEXT NOT NULL);
CREATE TABLE waiting (id INTEGER PRIMARY KEY AUTOINCREMENT, cells TEXT NOT NULL, label TEXT);
INSERT INTO filed VALUES (3, 1, 1, 1, NULL);
PRAGMA user_version = 2;"""


def contents(folder):
    with closing(Store(folder)) as store:
        ids = [*store.pool().tolist(), *store.gold()]
        return {at: store.inputs(at, ["text"])[0] for at in ids}, store.gold(), store.note("stream")


def written(folder, script):
    with closing(sqlite3.connect(folder / "examples.db")) as database:
        database.executescript(script)
    return folder / "examples.db"


@pytest.mark.parametrize("script", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_an_earlier_version_opens_whole_with_its_ids(tmp_path, script):
    written(tmp_path, script)
    assert contents(tmp_path) == ({3: "fig", 7: "a cat"}, {7: "animal"}, b"\0\1\2")
    with closing(Store(tmp_path)) as store:
        store.add(["text"], [Example(("owl",))])
        store.verify()
        assert store.pool().tolist() == [3, 10]


def test_an_earlier_version_that_is_damaged_is_not_given_a_checksum(tmp_path):
    path = written(tmp_path, VERSION_2)
    path.write_bytes(path.read_bytes().replace(b"a cat", bytes(5)))
    with pytest.raises(InputError, match=r"examples\.db is damaged"):
        Store(tmp_path)


def test_zeros_anywhere_change_nothing_or_are_noticed(tmp_path):
    with closing(Store(tmp_path)) as store:
        store.add(["text"], [Example((f"row {at} " * 9,), "a" if at % 2 else None) for at in range(99)])
        store.set_note("stream", bytes(range(256)) * 20)
    whole, expected, noticed = (tmp_path / "examples.db").read_bytes(), contents(tmp_path), 0
    for at in [at for at in range(0, len(whole), 199) if any(whole[at : at + 16])]:
        (folder := tmp_path / str(at)).mkdir()
        (folder / "examples.db").write_bytes(whole[:at] + bytes(16) + whole[at + 16 :])
        try:
            assert contents(folder) == expected
        except InputError as error:
            noticed += str(error).startswith(f"{folder / 'examples.db'} is damaged")
    assert noticed > 80


def test_a_commit_is_synced_with_its_journals_deletion(tmp_path):
    with closing(Store(tmp_path)) as store:
        assert store.database.execute("PRAGMA synchronous").fetchone() == (3,)
