"""The pages of `--report`, in Chromium: the one on PATH, or the one that CHROMIUM names."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from conftest import Run
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

Open = Callable[..., Page]


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def open_page(browser: Browser, tmp_path: Path) -> Iterator[Open]:
    """Opens `page.html` offline. Any message on its console, and any other file that it asks for, fails the test."""
    faults: list[str] = []
    address = (tmp_path / "page.html").as_uri()

    def opened(width: int = 1280, scheme: str = "light") -> Page:
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
        page.emulate_media(color_scheme="dark" if scheme == "dark" else "light")
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("request", lambda request: faults.append(request.url) if request.url != address else None)
        page.goto(address)
        return page

    yield opened
    assert faults == []


def hover(page: Page, target: Locator) -> Locator:
    """Gives the tooltip, which must be on the screen."""
    target.scroll_into_view_if_needed()
    # Scrolling hides the tooltip, and its event comes with the next frame.
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    target.hover(force=True)
    expect(page.locator("#tip")).to_be_in_viewport(ratio=1)
    return page.locator("#tip")


def test_hovering_over_the_peak_shows_its_block_and_what_fills_it(run: Run, open_page: Open) -> None:
    trace = json.loads(run("profile config.toml --json --budget min --report page.html"))["trace"]
    page, peak = open_page(), trace["peak"]
    expect(page.locator("#tip")).to_be_hidden()
    tip = hover(page, page.locator("circle.peak"))
    expect(tip).to_contain_text(trace["blocks"][peak["block"]]["name"])
    total = (peak["total_bytes"] + peak["program_bytes"]) / 2**20
    shown = tip.locator("tr", has_text="total").locator("td").last.inner_text()
    assert float(shown.removesuffix(" MiB")) == pytest.approx(total, abs=0.051)
    for mark in ("path.predicted", "line.budget", "rect.recomputed", "rect.half"):
        expect(page.locator(mark).first).to_be_attached()
    page.mouse.move(1, 1)
    expect(tip).to_be_hidden()


@pytest.mark.parametrize(
    ("command", "charts"),
    [
        ("train", {"timeline": 1, "loss": 1}),
        ("profile", {"timeline": 1}),
        ("plan --max-batch --budget 64MiB", {"timeline": 1, "sweep": 1}),
        ("compare", {"timeline": 4, "loss": 1}),
    ],
)
def test_each_page_works_wide_and_narrow(run: Run, open_page: Open, command: str, charts: dict[str, int]) -> None:
    run(f"{command} config.toml --report page.html")
    backgrounds = set()
    for width, scheme in ((1280, "light"), (360, "dark")):
        page = open_page(width, scheme)
        for kind, count in charts.items():
            expect(page.locator(f".chart.{kind} svg")).to_have_count(count)
            assert any(map(str.isdigit, hover(page, page.locator(f".chart.{kind} svg").last).inner_text()))
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not any(word in page.inner_text("body") for word in ("NaN", "undefined", "null"))
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_profile_of_long_names_fits_a_laptop_screen(run: Run, open_page: Open, tmp_path: Path) -> None:
    (tmp_path / "config.toml").write_text(run("init bert"))
    run("profile config.toml --budget min --report page.html")
    tables = open_page(1200, "light").locator(".scroll")
    hidden = tables.evaluate_all("all => all.map(x => x.scrollWidth - x.clientWidth)")
    assert hidden
    assert max(hidden) == 0


def test_a_users_text_stays_text(run: Run, open_page: Open, tmp_path: Path) -> None:
    name = '<!--<script><b>&amp;"é.toml'
    (tmp_path / "config.toml").rename(tmp_path / name)
    run(f"plan {name} --report page.html")
    page = open_page()
    expect(page.locator("code").first).to_have_text(f"ckpt-train plan {name}")
    expect(page.locator(".chart.timeline svg")).to_have_count(1)


def test_an_evaluation_shows_its_figures(run: Run, open_page: Open) -> None:
    run("train config.toml")
    result = json.loads(run("eval run/best --json --report page.html"))
    expect(open_page().locator("dl div", has_text="chrF")).to_contain_text(f"{result['chrf']:.2f}")


def test_a_confusion_matrix_shows_each_count_under_its_names(run: Run, open_page: Open, tmp_path: Path) -> None:
    names = ["</script><b>", "long " * 11 + "name", "plain"]
    rows = "".join(f"{text},{name}\n" for name in names for text in ("a b", "b c", "c"))
    (tmp_path / "texts.csv").write_text(f"text,label\n{rows}")
    (tmp_path / "config.toml").write_text(run("init bert"))
    data = "--set data.train=texts.csv --set data.validation=texts.csv"
    run(f"train config.toml {data} --set train.steps=1 --set checkpoint.dir=run")
    result = json.loads(run("eval run --json --report page.html"))
    for width, scheme in ((1280, "light"), (360, "dark")):
        page = open_page(width, scheme)
        assert page.locator(".matrix tbody th").all_inner_texts() == names
        cells = page.locator(".matrix td")
        counts = [count for row in result["confusion_matrix"] for count in row]
        assert [int(text or 0) for text in cells.all_inner_texts()] == counts
        expect(hover(page, cells.nth(2))).to_contain_text(f"actual: {names[0]}predicted: plain{counts[2]} of 3")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not any(word in page.inner_text("body") for word in ("NaN", "undefined", "null"))
