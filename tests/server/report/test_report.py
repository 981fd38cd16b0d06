"""The report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from fewfed import InputError
from fewfed.client.device import Device
from fewfed.common.protocol.payload import Payload
from fewfed.server.report.page import write_report

pytestmark = pytest.mark.slow

SCRIPT = "<script>alert(1)</script>"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_seeds_a_dropout_and_a_run_in_progress_at_both_widths(run, tmp_path, monkeypatch):
    answer, settings = (
        Device.answer,
        [f'task.labels."{SCRIPT}"=good', "rounds=3", "data.test_every=1", "split.devices=3"],
    )

    settings.append("privacy.masking=false")  # or the dropout would stop the only pod

    def dropping(self, request, *rest):
        out = (
            self.settings.name == "device-2"
            and Payload.from_bytes(request).fields.get("turn", [0, 0])[1] == 1
        )
        return Payload({"error": SCRIPT}).to_bytes() if out else answer(self, request, *rest)

    monkeypatch.setattr(Device, "answer", dropping)
    for seed in range(2):
        run(*settings, f"seed={seed}", "split.board=pi4", "split.gflops=[1, 1, 0.01]", out=f"seed-{seed}")
    run(*settings, "method=moments", out="unfinished")
    (tmp_path / "unfinished/summary.json").unlink()
    write_report([tmp_path / name for name in ("seed-0", "seed-1", "unfinished")], tmp_path / "all.html")
    assert str(tmp_path) not in (tmp_path / "all.html").read_text()

    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=BROWSER).new_page(), []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda each: events.append(each))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request)
        )
        for name in ("seed-0/report.html", "all.html"):
            for width, across in {1200: 4, 1050: 4, 980: 2, 360: 1}.items():
                page.set_viewport_size({"width": width, "height": 800})
                page.goto((tmp_path / name).as_uri())
                page.screenshot(path=tmp_path / f"{width}.png", full_page=True)
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                tops = [chart.bounding_box()["y"] for chart in page.locator("svg").all()]
                assert tops.count(tops[0]) == across
                hidden = page.locator("section .scroll").evaluate_all(
                    "all => all.map(each => each.scrollWidth - each.clientWidth)"
                )
                assert width == 360 or not any(hidden)
                assert (
                    page.locator("td", has_text=SCRIPT).first.is_visible()
                    and not page.locator("script").count()
                )
        energy = [
            text for text in page.locator("svg .axis, section th").all_text_contents() if "Energy" in text
        ]
        assert len(energy) == 4 and all("(modelled)" in text for text in energy)
        assert [page.locator(each).count() for each in ("svg", "polyline", "polygon")] == [4, 8, 4]
        assert page.locator(".lane .out").count() and page.locator(".lane .slow").count()
        assert "2 seeds" in page.inner_text("body") and "in progress" in page.inner_text("body")
        assert events == []


def test_a_run_with_no_rounds_has_a_report_and_other_folders_are_refused(run, tmp_path):
    run("rounds=0")
    assert "No round has been scored" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(InputError, match="not a run folder"):
        write_report([tmp_path], tmp_path / "page.html")
