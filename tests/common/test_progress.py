from types import SimpleNamespace

from fewfed.common import progress
from fewfed.common.progress import ProgressFile, Step, read_step


def test_the_time_left_leaves_out_what_came_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([60, 62, 70, 200, 201]).__next__))
    file, seen = ProgressFile(tmp_path / "progress"), []
    file.begin("train")
    for done, total in [(1, 6), (2, 6), (6, 6), (16, 64), (32, 64)]:
        file.advance(done, total)
        seen.append(read_step(tmp_path / "progress"))
    assert seen == [
        Step("train", 1, 6, None),
        Step("train", 2, 6, 8),
        None,
        Step("train", 16, 64, None),
        Step("train", 32, 64, 2),
    ]
