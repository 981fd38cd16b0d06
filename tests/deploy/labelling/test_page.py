"""From a file with no labels and no classes to a trained model, in a real browser, by keyboard alone."""

import shlex
import shutil
import subprocess
from collections import Counter
from contextlib import contextmanager

import httpx
import pytest
from helpers import FEWFED, read_rows, write_rows
from playwright.sync_api import expect, sync_playwright

from fewfed.deploy.simulation.tiny import TOPICS, write_texts

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
MARKUP = '<img src=x onerror="alert(1)"> <b>apple</b> &amp; pear'
LIMIT_MS = 240_000

pytestmark = [pytest.mark.system, pytest.mark.skipif(BROWSER is None, reason="needs Chromium")]


def topic_of(text):
    return next(topic for topic, words in TOPICS.items() if set(words) & set(text.split()))


@contextmanager
def serving(data, model):
    """Ends with kill -9."""
    process = subprocess.Popen([FEWFED, "label", data, "--model", model], stdout=subprocess.PIPE, text=True)
    try:
        yield process.stdout.readline().strip()
    finally:
        process.kill()
        process.communicate()


def shown(page):
    expect(page.locator("#desk:not(.busy) #row .text")).to_be_visible()
    return page.inner_text("#row .text")


def press(page, key, said):
    page.keyboard.press(key)
    expect(page.locator("#desk:not(.busy) #said")).to_contain_text(said)


def label(page):
    """With a digit if the class has one, or else by typing it."""
    text, names = shown(page), page.locator(".choice .name").all_inner_texts()
    if (topic := topic_of(text)) not in names:
        page.keyboard.type(topic)
    press(page, str(names.index(topic) + 1) if topic in names else "Enter", f"Saved. Labelled “{topic}”")
    return {text: topic}


def counts(page):
    return {name: int(count) for name, count in map(str.splitlines, page.locator(".count").all_inner_texts())}


def test_from_no_labels_to_a_model(tmp_path, tiny_model, cli):
    texts = [text for text, _ in read_rows(write_texts(tmp_path / "texts.csv", 150))]
    data = write_rows(tmp_path / "my <rows>.csv", [["text"], *([text] for text in [*texts, MARKUP])])
    before, given, events = data.read_bytes(), {}, []
    config = shutil.copytree(tiny_model, model := tmp_path / "encoder") / "config.json"
    config.write_text(config.read_text().replace("ForMaskedLM", "Model"))
    expect.set_options(timeout=LIMIT_MS)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE).new_context()
        browser.set_default_timeout(LIMIT_MS)
        browser.on("dialog", events.append), browser.on("weberror", events.append)
        browser.on("request", lambda each: each.url.startswith("http://127.0.0.1:") or events.append(each))
        page, other = browser.new_page(), browser.new_page()

        with serving(data, model) as url:
            for path in ("/", "/api/status"):
                assert httpx.get(httpx.URL(url).join(path), trust_env=False).status_code == 401
            page.goto(url), other.goto(url)
            expect(page.locator(".group").first).to_be_visible()
            expect(page.locator("h1")).to_contain_text(data.name)
            for _ in range(6):
                assert shown(page) != shown(other)
                given |= label(page) | label(other)
            assert len(given) == 12
        page.keyboard.press("1")
        expect(page.locator("#trouble")).to_contain_text("fewfed does not answer")
        other.close()

        with serving(data, model) as url:
            page.goto(url)
            skipped = shown(page)
            assert counts(page) == Counter(given.values())
            press(page, "ArrowRight", "Skipped")
            assert shown(page) != skipped
            press(page, "ArrowLeft", "Undone")
            assert shown(page) == skipped
            for _ in range(12):
                given |= label(page)
            expect(page.locator("#estimate .figure")).to_contain_text("% to ")
            expect(page.locator(".choice.guess")).to_be_visible()

            page.keyboard.press("/"), page.keyboard.type("ONERROR")
            page.keyboard.press("Enter")
            expect(page.locator(".item:focus .text")).to_have_text(MARKUP)
            page.keyboard.press("Enter")
            expect(page.locator("#desk:not(.busy) #row .text")).to_have_text(MARKUP)
            page.keyboard.press("+"), page.keyboard.type("<i>odd</i>")
            press(page, "Enter", "Labelled “<i>odd</i>”")
            assert counts(page)["<i>odd</i>"] == 1 and not page.locator("img, i").count()

            page.keyboard.press("F2"), page.keyboard.press("End"), page.keyboard.press("Tab")
            page.keyboard.type("fruit")
            press(page, "Enter", "Merged “<i>odd</i>” into “fruit”")
            given[MARKUP] = "fruit"

            page.set_viewport_size({"width": 360, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            page.keyboard.press("Control+Enter")
            expect(page.locator("#ending pre")).to_have_count(2)
            train, predict = (shlex.split(each)[1:] for each in page.locator("#ending pre").all_inner_texts())

    folder = tmp_path / f"{data.name}.labels"
    assert {text: name for text, name in read_rows(folder / "labelled.csv") if name} == given
    assert cli(*train, "--engine", "inline")[0] == 0 and cli(*predict)[0] == 0
    hits = [row[1] == topic_of(row[0]) for row in read_rows(folder / "predictions.csv")]
    assert sum(hits) > 0.7 * len(hits) and data.read_bytes() == before and events == []
