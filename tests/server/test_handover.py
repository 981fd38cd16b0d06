"""The server's paths reach its ServerApp, and no device."""

import os

import pytest

from fewfed import RunError
from fewfed.client.device import Device
from fewfed.deploy.engines.engine import Engine
from fewfed.server import handover
from fewfed.server.handover import Handover
from fewfed.server.run.job import Joining


def test_a_ticket_is_private_and_good_once_and_only_for_its_own_user(monkeypatch):
    told = Handover(launcher=1, out="/runs/é")
    ticket = told.leave()
    assert handover._path(ticket).stat().st_mode & 0o777 == 0o600
    with monkeypatch.context() as patch, pytest.raises(RunError, match="as the SuperLink's user"):
        patch.setattr(os, "getuid", lambda: -1)
        Handover.take(ticket)
    assert Handover.take(ticket) == told
    assert not handover._path(ticket).exists()


def test_no_request_names_the_servers_run_data_or_model(run, tmp_path, monkeypatch):
    requests, answer = [], Device.answer

    def recorded(device, request, *rest):
        requests.append(request)
        return answer(device, request, *rest)

    monkeypatch.setattr(Device, "answer", recorded)
    monkeypatch.setattr(Engine, "joining", lambda *_: Joining(awaited=2, real=True))
    run("rounds=1")
    assert any(b"tiny-model" in each for each in requests)
    assert not any(str(tmp_path).encode() in each for each in requests)
