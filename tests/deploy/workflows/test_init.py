"""`init` and `--dry-run`."""

import re

import pytest
from helpers import read_rows, write_number_project, write_pictures, write_rows

import fewfed
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.cli.results import estimate_text
from fewfed.deploy.simulation.tiny import TOPICS
from fewfed.deploy.workflows.dataset import fleet_dataset, load_dataset
from fewfed.deploy.workflows.estimate import estimate
from fewfed.deploy.workflows.init import write_recipe
from fewfed.strategies.auto.names import in_words


def written(source, label=None, on_fleet=False, **options):
    out = source.parent / "recipes" / f"{source.name}.toml"
    write_recipe([str(source)], out, label, "utf-8", on_fleet=on_fleet, **options)
    return out


def test_a_survey_as_a_spreadsheet_saves_it(tmp_path):
    rows = [
        f"{at};Well, that was, I think, number {at};{['Positive', 'negative ', '', ''][at % 4]};{at % 3}"
        for at in range(24)
    ]
    (tmp_path / "survey.csv").write_text(
        "\n".join(["\ufeffOur survey", "", "Row ID;Comment;Verdict;Stars", *rows])
    )
    task = load_dataset(read_recipe(written(tmp_path / "survey.csv", size="best"))).recipe.task
    assert (task.template, task.label_column) == ("{Comment} It was {mask}.", "Verdict")
    assert task.labels == {"negative": ["terrible"], "Positive": ["great"]}


def test_what_cannot_be_told_is_asked_and_users_text_stays_text(tmp_path):
    name = 'a"\n[budget]\ntime_s = 1 #'
    data = write_rows(
        tmp_path / "a.csv",
        [["{text}", "one", "two"], *([f"text number {at}", [name, "0"][at % 2], at % 2] for at in range(9))],
    )
    with pytest.raises(fewfed.InputError, match=r"'one', 'two' .* Name it with --label"):
        written(data)
    recipe = fleet_dataset(read_recipe(written(data, "ONE", on_fleet=True))).recipe
    assert (recipe.task.inputs, recipe.task.classes, recipe.budget.time_s) == (["{text}"], ["0", name], None)
    with pytest.raises(fewfed.InputError, match="exists"):
        written(data, "one")


def test_pictures_and_numbers(tmp_path):
    assert (
        load_dataset(read_recipe(written(write_pictures(tmp_path / "photos", 6)))).recipe.task.kind == "image"
    )
    write_number_project(tmp_path)
    summary = fewfed.run(
        written(tmp_path / "train.jsonl"),
        tmp_path / "run",
        engine="inline",
        overrides=[f"data.test={tmp_path / 'test.jsonl'}"],
        quiet=True,
    )
    assert summary["accuracy"] > 0.9
    prices = write_rows(tmp_path / "prices.csv", [["size", "target"], *([at, at * 1.5] for at in range(40))])
    assert read_recipe(written(prices)).task.range == [0, 58.5]


def test_a_text_recipe_runs_as_it_stands(recipe, tmp_path):
    rows = read_rows(tmp_path / "train.csv")
    data = write_rows(tmp_path / "mine.csv", [["text", "label"], *rows[:64], *(row[:1] for row in rows[64:])])
    fewfed.run(
        written(data),
        tmp_path / "run",
        engine="inline",
        overrides=[f"model={tmp_path / 'tiny-model'}"],
        quiet=True,
    )
    assert fewfed.load(tmp_path / "run").predict([{"text": "cat dog owl"}])[0]["prediction"] == "animal"


@pytest.mark.parametrize("method", ["moments", "fedavg", "fes", "fl2", "ode"])
def test_a_dry_run_is_within_a_factor_of_two(run, recipe, method):
    settings = [f"method={method}", "rounds=4", "round.gold_rounds=3"]
    figures, summary = estimate(load_dataset(read_recipe(recipe, settings))), run(*settings)
    assert 0.5 < sum(each["flops"] for each in figures["devices"]) / summary["flops"] < 2
    assert 0.5 < sum(each["bytes_up"] for each in figures["devices"]) / summary["bytes_up"] < 2
    assert "device-2  pi4" in estimate_text(figures)


def test_no_row_of_data_and_no_title_is_taken_for_the_header(tmp_path):
    rows = [[f"bought some thing number {at}", ["Aldi", "Lidl", "Target"][at % 3]] for at in range(30)]
    shops = write_rows(tmp_path / "shops.csv", [["description", "merchant"], *rows])
    assert read_recipe(written(shops)).task.label_column == "merchant"
    once = write_rows(tmp_path / "once.csv", [["description", "merchant"], *rows[:5]])
    with pytest.raises(fewfed.InputError, match="either row 1 or row 4"):
        written(once)
    titled = write_rows(
        tmp_path / "titled.csv", [["Receipts", "March 2026"], ["description", "merchant"], *rows]
    )
    with pytest.raises(fewfed.InputError, match="row 2 could be the header"):
        written(titled)
    assert read_recipe(written(titled, "merchant")).task.classes == ["Aldi", "Lidl", "Target"]


def test_a_file_with_no_rows_is_named_as_such(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n")
    with pytest.raises(fewfed.InputError, match="a header and no rows"):
        write_recipe([str(tmp_path / "a.csv")], tmp_path / "recipe.toml", None, "utf-8", on_fleet=False)


def texts_of(folder, classes, text="a text about thing number"):
    rows = ([f"{text} {at}", classes[at % len(classes)]] for at in range(600))
    return write_rows(folder / "texts.csv", [["text", "label"], *rows])


@pytest.mark.parametrize(
    ("size", "classes", "models"),
    [
        (None, ["lateDelivery", "wrong_item"], ["intfloat/e5-small-v2"]),
        ("best", ["lateDelivery", "wrong_item"], ["intfloat/e5-base-v2", "FacebookAI/roberta-base"]),
        ("best", ["cat_1", "cat_2"], ["intfloat/e5-base-v2"]),
    ],
)
def test_each_size_is_light_and_has_names_and_a_modelled_cost(tmp_path, cli, size, classes, models):
    out = tmp_path / "a.toml"
    _, said, _ = cli("init", texts_of(tmp_path, classes), "--out", out, *(["--size", size] if size else []))
    recipe = read_recipe(out)
    assert (recipe.models, set(recipe.backends), recipe.task.names) == (models, {"onnx"}, True)
    assert recipe.task.prompted == (len(models) > 1)
    assert not recipe.task.prompted or recipe.task.labels["lateDelivery"] == ["late delivery"]
    small, best = (int(each.replace(",", "")) for each in re.findall(r"([\d,]+) J", said))
    assert "Pi 4, as modelled" in said and f"{size or 'small'} (chosen)" in said
    assert best == pytest.approx((4 if "cat_1" in classes else 8) * small, rel=0.05)


@pytest.mark.parametrize("options", [["--size=huge"], ["--size=best", "--model=mlp"]])
def test_a_size_that_cannot_be_is_refused(tmp_path, cli, options):
    status, _, error = cli("init", texts_of(tmp_path, "ab"), "--out", tmp_path / "a.toml", *options)
    assert status == 2 and "size" in error and not (tmp_path / "a.toml").exists()


def test_names_are_split_into_words():
    names = ["book_flight", "bookFlight", "HTTPServerError", "URLs", "__label__spam", "my iPhone broke"]
    words = ["book flight", "book flight", "http server error", "urls", "label spam", "my iPhone broke"]
    assert list(map(in_words, names)) == words


@pytest.mark.parametrize("header", [["text", "channel"], ["text", "channel", "Label"]])
def test_classes_and_no_label_make_a_first_model(recipe, tmp_path, header):
    rows = read_rows(tmp_path / "train.csv")[1:]
    cells = [[row[0], ["mail", "phone"][at % 2], ""][: len(header)] for at, row in enumerate(rows)]
    out = written(write_rows(tmp_path / "pool.csv", [header, *cells]), classes=",".join(TOPICS))
    described = [f"task.labels.{topic}={list(words)}" for topic, words in TOPICS.items()]
    settings = [f"model={tmp_path / 'tiny-model'}", f"data.test={tmp_path / 'test.csv'}", *described]
    assert read_recipe(out).task.label_column == [*header, "label"][2]
    assert (
        fewfed.run(out, tmp_path / "run", engine="inline", overrides=settings, quiet=True)["accuracy"] > 0.8
    )
    write_rows(tmp_path / "pool.csv", [["text", "verdict"], *rows])
    with pytest.raises(fewfed.InputError, match="no column"):
        load_dataset(read_recipe(out))


def test_names_that_are_not_words_make_no_model_without_labels(tmp_path):
    out = written(texts_of(tmp_path, [""]), classes="A,B,cat_17")
    with pytest.raises(fewfed.InputError, match="label"):
        load_dataset(read_recipe(out))


def test_one_name_without_words_does_not_spoil_the_others(tmp_path):
    assert not read_recipe(written(texts_of(tmp_path, [""]), classes="w2,taxes,pay_bill")).needs_labels


@pytest.mark.parametrize(("size", "model"), [("small", "MiniLM-L12-v2"), ("best", "mpnet-base-v2")])
def test_each_size_has_a_multilingual_form(recipe, tmp_path, monkeypatch, size, model):
    monkeypatch.setattr("fewfed.common.models.coverage.find_files", lambda *_: tmp_path / "tiny-model")
    found = read_recipe(written(texts_of(tmp_path, ["late", "lost"], "พัสดุยังมาไม่ถึง"), size=size))
    assert found.model == f"sentence-transformers/paraphrase-multilingual-{model}"
    assert found.task.names and not found.task.prompted
