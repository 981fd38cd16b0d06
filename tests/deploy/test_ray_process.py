"""The process behind engine `ray`, without Ray."""

import sys
from unittest.mock import Mock

import pytest

from fewfed.deploy.engines import ray_process


def test_it_ends_at_once_if_ray_dies(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ray_process, "actor_state", lambda _: [[Mock()]])
    monkeypatch.setattr(ray_process, "run_simulation", Mock(side_effect=RuntimeError("no raylet")))
    monkeypatch.setattr(ray_process, "os", Mock(_exit=sys.exit))
    with pytest.raises(SystemExit, match="1"):
        ray_process.main(tmp_path)
    assert "no raylet" in capsys.readouterr().err
