"""Whole runs with `privacy.epsilon`, and a real device's part in them."""

import secrets
import shutil
from contextlib import closing
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest

import fewfed
from fewfed.client.budget import Budget
from fewfed.client.device import Device
from fewfed.client.handlers.private import sums_of
from fewfed.client.model_cache import ModelCache
from fewfed.client.storage.store import Store
from fewfed.common.errors import InputError
from fewfed.common.models.features import Features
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
from fewfed.server.run.checkpoint import cohort_of
from fewfed.server.run.folder import RunFolder
from fewfed.strategies import private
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


def test_only_the_servers_own_rows_say_what_is_unfamiliar(project, summary):
    assert fewfed.load(project.parent / "run").predict([{"text": "fig"}])[0]["unfamiliar"] is not None
    launched(project, "no server", "split.labels_at=devices")
    assert fewfed.load(project.parent / "no server").predict([{"text": "fig"}])[0]["unfamiliar"] is None


def test_two_runs_of_one_seed_draw_other_noise(project, summary):
    assert launched(project, "again")["model_sha256"] != summary["model_sha256"]


def test_a_round_that_is_played_again_costs_nothing_and_loses_nothing(project):
    head = private._head
    for lines in 0, 1, 1, 1:  # the second round alone would have used up the run's share
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            left = lines - len(RunFolder(project.parent / "cut").read_rounds())
            patch.setattr(
                private, "_head", Mock(wraps=head, side_effect=[*[DEFAULT] * left, KeyboardInterrupt])
            )
            launched(project, "cut", resume=True)
    summary, lines = launched(project, "cut", resume=True), RunFolder(project.parent / "cut").read_rounds()
    spent = [Budget(each.parent, Consent()).spent for each in (project.parent / "cut").rglob("privacy.db")]
    assert (len(lines), summary["epsilon"], len(spent)) == (4, 3, 3) and 2.99 < min(spent) <= max(spent) <= 3
    assert not any("work_done" in each for line in lines for each in line["devices"])


def test_a_run_that_stops_early_reports_what_it_spent(project):
    summary = launched(project, "short", "budget.energy_j=1e-9")
    spent = max(
        Budget(each.parent, Consent()).spent for each in (project.parent / "short").rglob("privacy.db")
    )
    assert summary["rounds"] == 1 and 0 < spent <= summary["epsilon"] < spent + 0.01 < 1


def test_rounds_of_mere_noise_do_not_dilute_those_before(project, monkeypatch, seeded):
    monkeypatch.setattr(private, "_SHARES", (0.1, 0.9, 0.9, 0.9))
    summary = launched(project, "spent", "split.labels_at=devices", "privacy.epsilon=1000")
    lines = RunFolder(project.parent / "spent").read_rounds()
    assert [line["devices"][0].get("work_done") for line in lines] == [None, None, 0, 0]
    assert summary["accuracy"] > 0.6


def test_a_recipe_can_ask_for_larger_pods(project):
    launched(project, "large", "split.devices=6", "privacy.min_pod=5")
    assert list(map(len, cohort_of(RunFolder(project.parent / "large")).pods)) == [6]
    with pytest.raises(InputError, match=r"set privacy\.epsilon"):
        build_recipe({"privacy": {"min_pod": 5}})


def test_no_teacher_takes_an_example_beyond_the_sensitivity():
    teacher = np.array([[0, 0], [0, 0], [0, 3.14j]], np.complex64)
    request = SumPrivately(rho=1, axis=np.zeros(2), teacher=teacher)
    assert np.linalg.norm(sums_of(request, np.ones((1, 2)), np.array([-1]))) <= 2**0.5


def test_sums_that_are_all_noise_leave_the_servers_labels_in_charge(project, seeded):
    drowned = launched(project, "drowned", "privacy.epsilon=0.1")
    assert drowned["accuracy"] > drowned["gold_only_accuracy"] - 0.1 > 0.5


def test_labels_on_devices_teach_where_the_noise_is_slight(project, seeded):
    recipe = read_recipe(project, [*PRIVATE, "split.labels_at=devices", "privacy.epsilon=1000"])
    summary = runs.launch(recipe, out := project.parent / "slight", "inline", resume=False)
    assert summary["accuracy"] > 0.6 and f"<td>{summary['epsilon']}</td>" in (out / "report.html").read_text()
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


def test_an_examples_features_do_not_depend_on_its_neighbours(project, summary):
    job = (run := RunFolder(project.parent / "run")).read_job()
    encoder = Device(settings_of(run, job)[0], ModelCache(), None).encoder(job.setup)
    rows = [each.inputs for each in job.test[:16]]
    [together], [first] = (Features(encoder, each).outputs(alone=True) for each in (rows, rows[:1]))
    assert (together.features[0] == first.features[0]).all()


def test_no_recipe_makes_the_counts_of_a_device_with_a_budget_confirm_a_guess(project, summary, tmp_path):
    job = (run := RunFolder(project.parent / "run")).read_job()
    (data := tmp_path / "data.csv").write_text("text,label,salary\nfig,fruit,10\npear,,20\nplum,fruit,90\n")
    own = {"identity": "a", "folder": tmp_path, "consent": Consent(epsilon=4.0), "system": tmp_path}
    device = Device(settings_of(run, job)[0].model_copy(update=own | {"data": data}), ModelCache(), None)

    def told(**task):
        setup = job.setup.model_dump(exclude_none=True)
        asked = Describe(run=setup | {"task": setup["task"] | task})
        said = Payload.from_bytes(device.answer(asked.payload().to_bytes())).fields
        return [said.get(key) for key in ("gold", "pool", "misfit", "fault")]

    assert told() == [2, 1, None, None]
    assert told(label_column="label", unlabelled=["fruit"], labels={"a": "a", "b": "b"})[:2] == [2, 1]
    assert told(label_column="salary", unlabelled=["90"]) == told(label_column="salary", unlabelled=["91"])
    low, high = (told(label_column="salary", labels={}, range=[0, most]) for most in (50, 100))
    assert low == high and "only text and images" in low[2]


def test_a_real_device_with_a_budget_withholds_all_but_noisy_sums(project, summary, tmp_path):
    job = (run := RunFolder(project.parent / "run")).read_job()
    emulated = settings_of(run, job)[0]
    consent = Consent(epsilon=4.0, allow_clear=["all"])
    own = {"identity": "a", "folder": tmp_path, "consent": consent, "system": tmp_path}
    with closing(Store(emulated.folder)) as store:
        total, gold = store.sizes()
    shutil.copy(emulated.folder / "examples.db", tmp_path)
    device = Device(emulated.model_copy(update=own), ModelCache(), None)
    noised, weights = job.setup.model_dump(exclude_none=True), device.encoder(job.setup).loaded()

    def answer(request, setup):
        envelope = None if isinstance(request, Describe) else RunEnvelope(setup=setup, turn=0, keep=[])
        return Payload.from_bytes(device.answer(request.payload(envelope and weights, envelope).to_bytes()))

    def described(setup):
        return answer(Describe(run=setup), None).fields

    plain, asked = noised | {"spending": None}, SumPrivately(rho=0.18)
    assert "privacy.epsilon" in described(plain)["misfit"]
    assert not {"misfit", "unreadable", "unknown"} & described(noised).keys()
    for request, setup in (FeatureMoments(), plain), (FeatureMoments(), noised), (asked, plain):
        assert "privacy.epsilon" in answer(request, setup).error
    reply = answer(asked, noised)
    assert (reply.fields["phases"], reply.fields["gold"], reply.fields["pool"]) == ({}, gold, total - gold)
    assert np.all(reply.arrays["sums"] * 2**14 % 1 == 0) and reply.arrays["variance"] > 2 / 0.18
    assert described(noised)["epsilon_spent"] == pytest.approx(epsilon_of(0.18, 1e-6), rel=1e-3)
    assert "has room for" in described(noised | {"spending": noised["spending"] | {"run": "next"}})["misfit"]
