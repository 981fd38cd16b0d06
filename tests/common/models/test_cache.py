"""A damaged cache gives true values or none, and takes new ones."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from helpers import DAMAGES

from fewfed.common.models.cache import Entry, FeatureCache

ENTRIES = [Entry(b"key %d" % at, np.random.default_rng(at).bytes(5000), at) for at in range(60)]
VALUES = {each.key: each.value for each in ENTRIES}


def zero_in_a_value(path):
    path.write_bytes(path.read_bytes().replace(ENTRIES[7].value[100:164], bytes(64)))


def zero_the_header(path):
    path.write_bytes(bytes(100) + path.read_bytes()[100:])


@pytest.mark.parametrize("first", ["get", "put", "forget", "copy", "mend"])
@pytest.mark.parametrize("damage", [*DAMAGES.values(), zero_in_a_value, zero_the_header])
def test_whatever_meets_the_damage_first_it_is_rebuilt(tmp_path, damage, first):
    with (
        closing(FeatureCache(tmp_path, 10**8)) as cache,
        closing(FeatureCache(tmp_path / "copy", 10**8)) as copy,
    ):
        cache.put(ENTRIES), cache.close()
        damage(tmp_path / "cache-2.db")
        {
            "get": lambda: None,
            "put": lambda: cache.put(ENTRIES),
            "forget": lambda: cache.forget(range(30, 50)),
            "copy": lambda: copy.copy_from(cache, range(60)),
            "mend": lambda: cache.mend(),
        }[first]()
        for each in (cache, copy):
            assert each.get(list(VALUES)).items() <= VALUES.items()
        cache.put(ENTRIES)
        assert cache.get(list(VALUES)) == VALUES


def test_entries_from_before_checksums_are_kept_unless_they_are_zeroed(tmp_path):
    with closing(sqlite3.connect(tmp_path / "cache-2.db")) as database, database:
        database.execute("CREATE TABLE entries (age INTEGER PRIMARY KEY, key BLOB UNIQUE, value, example)")
        database.executemany("INSERT INTO entries VALUES (NULL, ?, ?, ?)", ENTRIES[5:8])
    zero_in_a_value(tmp_path / "cache-2.db")
    with closing(FeatureCache(tmp_path, 10**8)) as cache:
        assert cache.get(list(VALUES)) == {each.key: each.value for each in ENTRIES[5:7]}
