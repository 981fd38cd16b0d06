"""Whole runs with `privacy.epsilon`, and a real device's part in them."""

import secrets
import shutil
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

import fewfed
from fewfed.client.budget import Budget
from fewfed.client.device import Device
from fewfed.client.model_cache import ModelCache
from fewfed.client.storage.store import Store
from fewfed.common.errors import InputError
from fewfed.common.protocol.auto import FeatureMoments
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.message import RunEnvelope
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.private import SumPrivately
from fewfed.common.protocol.serving import Describe
from fewfed.common.recipe.reading import build_recipe, read_recipe
from fewfed.common.stats.accounting import epsilon_of
from fewfed.deploy.cli.display import result_text
from fewfed.deploy.cli.results import estimate_text
from fewfed.deploy.engines.engine import engine_named
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.deploy.simulation.tiny import write_project
from fewfed.deploy.workflows import run as runs
from fewfed.deploy.workflows.estimate import estimate
from fewfed.server.run.folder import RunFolder
from tests.helpers import write_image_model, write_picture_project

pytestmark = pytest.mark.slow
PRIVATE = ["task.prompt=false", "split.devices=3", "split.labels_at=server", "privacy.epsilon=3"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("private"), method="auto")


@pytest.fixture
def seeded(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", np.random.default_rng(0).bytes)


def launched(project, name, *settings, resume=False, **options):
    """Its devices' folders are kept."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "_completed", lambda folder, *_: folder.read_summary())
        recipe = read_recipe(project, [*PRIVATE, *settings])
        return runs.launch(recipe, project.parent / name, "inline", resume=resume, **options)


@pytest.fixture(scope="module")
def summary(project):
    return launched(project, "run")


def test_a_run_spends_its_epsilon_and_says_so(project, summary):
    ledgers = sorted((project.parent / "run").rglob("privacy.db"))
    assert len(ledgers) == 3  # the server's own worker has none
    for ledger in ledgers:
        assert 2.99 < Budget(ledger.parent, Consent()).spent <= 3
    assert (summary["epsilon"], summary["masked"]) == (3, True)
    assert "epsilon 3 at delta 1e-06" in result_text(summary, project, "fewfed")


def test_two_runs_of_one_seed_draw_other_noise(project, summary):
    assert launched(project, "again")["model_sha256"] != summary["model_sha256"]


def test_a_round_that_is_played_twice_costs_no_more(project):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fewfed.strategies.private._head", Mock(side_effect=KeyboardInterrupt))
        launched(project, "cut")
    assert launched(project, "cut", resume=True)["rounds"] == 4
    spent = [Budget(each.parent, Consent()).spent for each in (project.parent / "cut").rglob("privacy.db")]
    assert len(spent) == 3 and max(spent) < 2.9  # the last request got only noise


def test_sums_that_are_all_noise_leave_the_servers_labels_in_charge(project, seeded):
    drowned = launched(project, "drowned", "privacy.epsilon=0.1")
    assert drowned["accuracy"] > drowned["gold_only_accuracy"] - 0.1 > 0.5


def test_labels_on_devices_teach_where_the_noise_is_slight(project, seeded):
    recipe = read_recipe(project, [*PRIVATE, "split.labels_at=devices", "privacy.epsilon=1000"])
    summary = runs.launch(recipe, out := project.parent / "slight", "inline", resume=False)
    assert summary["accuracy"] > 0.6 and "<td>1000.0</td>" in (out / "report.html").read_text()
    assert fewfed.load(out).predict([{"text": "apple pear fig"}])


def test_a_pretrained_model_of_images_serves_too(tmp_path, seeded):
    model = write_image_model(tmp_path / "model", "resnet")
    settings = ["method=moments", f"model={model}", "privacy.epsilon=100"]
    recipe = read_recipe(write_picture_project(tmp_path), settings)
    assert runs.launch(recipe, tmp_path / "run", "inline", resume=False)["accuracy"] > 0.5


def test_a_dry_run_warns_where_noise_drowns_the_devices(project):
    def text(epsilon):
        recipe = read_recipe(project, [*PRIVATE, f"privacy.epsilon={epsilon}"])
        return estimate_text(estimate(runs.prepared(recipe, engine_named("inline"))))

    assert "would spend epsilon 1 " in text(1) and "drown" in text(1) and "drown" not in text(1000)


@pytest.mark.parametrize(
    "keys",
    [
        {"method": "fedavg"},
        {"model": "kernel", "method": "moments"},
        {"model": ["a", "b"]},
        {"personal": {"on_devices": True}},
        {"task": {"template": "{text} {mask}"}},
    ],
)
def test_a_recipe_that_would_send_something_unnoised_is_refused(keys):
    with pytest.raises(InputError, match=r"privacy\.epsilon"):
        build_recipe(keys | {"privacy": {"epsilon": 3}})


def test_an_earlier_runs_weights_are_not_passed_off_as_private(project, summary):
    with pytest.raises(InputError, match="--from"):
        launched(project, "later", earlier=project.parent / "run")


def test_a_real_device_with_a_budget_withholds_all_but_noisy_sums(project, summary, tmp_path):
    job = (run := RunFolder(project.parent / "run")).read_job()
    emulated = settings_of(run, job)[0]
    consent = Consent(epsilon=4.0, allow_clear=["all"])
    own = {"identity": "a", "folder": tmp_path, "consent": consent, "system": tmp_path}
    with closing(Store(emulated.folder)) as store:
        total, gold = store.sizes()
    shutil.copy(emulated.folder / "examples.db", tmp_path)
    device = Device(emulated.model_copy(update=own), ModelCache(), None)
    private, weights = job.setup.model_dump(exclude_none=True), device.encoder(job.setup).loaded()

    def answer(request, setup):
        envelope = None if isinstance(request, Describe) else RunEnvelope(setup=setup, turn=0, keep=[])
        return Payload.from_bytes(device.answer(request.payload(envelope and weights, envelope).to_bytes()))

    def described(setup):
        return answer(Describe(run=setup), None).fields

    plain, asked = private | {"spending": None}, SumPrivately(rho=0.18)
    assert "privacy.epsilon" in described(plain)["misfit"]
    assert not {"misfit", "unreadable", "unknown"} & described(private).keys()
    for request, setup in (FeatureMoments(), plain), (FeatureMoments(), private), (asked, plain):
        assert "privacy.epsilon" in answer(request, setup).error
    reply = answer(asked, private)
    assert (reply.fields["phases"], reply.fields["gold"], reply.fields["pool"]) == ({}, gold, total - gold)
    assert np.all(reply.arrays["sums"] * 2**14 % 1 == 0) and reply.arrays["variance"] > 2 / 0.18
    assert described(private)["epsilon_spent"] == pytest.approx(epsilon_of(0.18, 1e-6), rel=1e-3)
    assert (
        "has room for" in described(private | {"spending": private["spending"] | {"run": "next"}})["misfit"]
    )
