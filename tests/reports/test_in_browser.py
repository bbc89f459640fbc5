"""Each page in headless Chromium, with no network."""

import os
import shutil

import pytest

from reports.browser import Browser

_CHARTS = """[...document.querySelectorAll('figure')].map(figure => {
    const svg = figure.querySelector('svg'), frame = svg.getBoundingClientRect();
    const isDrawn = mark => {
        const box = mark.getBoundingClientRect();
        return box.width + box.height > 1 && box.right >= frame.left && box.left <= frame.right
            && box.bottom >= frame.top && box.top <= frame.bottom;
    };
    return {
        title: figure.querySelector('h3').textContent,
        width: frame.width,
        marks: [...svg.querySelectorAll('.role-mark > path')].filter(isDrawn).length,
        labels: svg.querySelectorAll('text').length,
    };
})"""

EXPECTED = {
    "run": {
        "Hit rate against capacity",
        "Where the hits went",
        "Requests on the roofline",
        "Time to first token (TTFT)",
        "Requests in flight",
        "Requests waiting in a queue",
        "Where the GPU time went",
    },
    "curve": {"Hit rate against capacity", "Prefill time saved"},
    "plan": {"Cost against attainment", "Why requests miss the SLO"},
    "frontier": {"Throughput against speed"},
    "sweep": {"Meet the SLO", "TTFT p99"},
}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None or os.name != "posix":
        pytest.skip("needs Chromium on PATH, which is absent")
    started = Browser(program, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.mark.parametrize("kind", EXPECTED)
@pytest.mark.parametrize("width", [1280, 360])
def test_the_charts_are_drawn_offline_with_no_console_error(browser, request, kind, width):
    page = request.getfixturevalue(f"{kind}_folder") / "report.html"
    browser.open(page, width)
    charts = browser.evaluate(_CHARTS)
    assert {chart["title"] for chart in charts} >= EXPECTED[kind]
    assert [c for c in charts if not (c["width"] > 300 and c["marks"] and c["labels"] > 3)] == []
    assert browser.evaluate("document.documentElement.scrollWidth") == width
    assert browser.evaluate("document.querySelector('h1').getBoundingClientRect().top") < 100
    assert browser.fetched() == [page.as_uri()]
    assert browser.console() == []


def test_a_chart_stays_with_its_legend_beside_a_long_table(browser, plan_folder):
    browser.open(plan_folder / "report.html", 1280)
    gap = browser.evaluate("""(() => {
        const table = document.querySelector('.table.beside');
        const figure = table.previousElementSibling;
        table.style.height = '2000px';
        const edge = selector => figure.querySelector(selector).getBoundingClientRect();
        return edge('svg').top - edge('h3').bottom;
    })()""")
    assert gap < 60


def test_the_browser_would_report_a_broken_chart(browser, tmp_path):
    (tmp_path / "page.html").write_text('<svg><path d="M0,NaN"/></svg><img src="absent.png">')
    browser.open(tmp_path / "page.html", 800)
    assert any("NaN" in str(message) for message in browser.console())
    assert len(browser.fetched()) == 2
