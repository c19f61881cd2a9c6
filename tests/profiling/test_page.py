"""report.html in headless Chromium. `opened` fails a page that logs an error or asks for anything."""

import pytest

import shardflow
from tests.support.browser import chromium, opened
from tests.support.traces import GLOO, MS, Script, data_parallel, simulate

MARKUP = "</script><img src=http://127.0.0.1:1/ onerror=alert(1)>\"'{{7*7}}&amp;"
# How light the map is where a rank's first cell should be: bands of 256 ranks, after a margin of 72 pixels.
LIGHTNESS = """(rank) => {
  const canvas = document.querySelectorAll("#map canvas")[rank >> 8];
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  pen.drawImage(canvas, -Math.floor(72 + (canvas.width - 72) * ((rank & 255) + 0.5) / 256), -3);
  return pen.getImageData(0, 0, 1, 1).data[1];
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def column(page, section, index):
    return page.locator(f"#{section} tbody td:nth-child({index})").all_inner_texts()


def test_findings_come_first_and_the_charts_show_the_figures(browser, tmp_path):
    report = shardflow.profile(GLOO, tmp_path)
    with opened(browser, tmp_path / "report.html") as page:
        sections = page.locator("section").evaluate_all("all => all.map(one => one.id)")
        assert sections == ["findings", "worst", "steps", "heat", "ranks", "collectives", "kernels"]
        assert page.locator("#findings li").first.inner_text().startswith("Rank 2 on node0 stalls outside any operator")

        assert "What to try" in page.locator("#findings li").first.inner_text()
        assert page.locator("#worst .blamed").all_inner_texts() == ["rank 2 node0"]
        assert page.locator("#worst .marked + text").all_text_contents() == ["Host stall: 60.5 ms"]

        cells = page.locator("#map canvas")
        cells.click(position={"x": 100, "y": 2.5 * 26})  # The first step, in the third row.
        assert page.locator("#rank").input_value() == "2"
        cells.hover(position={"x": 100, "y": 0.5 * 26})
        assert page.locator("#tip").inner_text().startswith("Rank 0, step 3: 94.4 ms\n")

        heights = page.locator("#bars rect.other").evaluate_all("all => all.map(bar => bar.height.baseVal.value)")
        others = [step.others_ns for step in report.ranks[2].steps]
        assert [height / heights[0] for height in heights] == pytest.approx([ns / others[0] for ns in others], 1e-4)

        page.locator("#ranks").get_by_role("button", name="Others").click()
        assert column(page, "ranks", 1) == ["2 straggler", "0", "1", "3"]
        for measure in range(5):
            page.select_option("#measure", index=measure)
        assert page.locator("#most").inner_text() == "106 ms"
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_names_stay_text_and_odd_runs_draw(browser, tmp_path):
    traces = tmp_path / "<b>traces"
    lagging = Script(0, 3, host=MARKUP).step(1, 0, 100).step(2, 100, 100).kernel(MARKUP, 10, 300)
    lagging.save(traces / "rank-0.json")
    shardflow.profile(traces, tmp_path / "old", definitions="visualdl")
    lagging.kernel(MARKUP, 300, 400, launched=20).save(traces / "rank-0.json")
    (traces / "<i>rank-1.json").write_text(Script(1, 3).step(7, 0, 50).text()[:-2])
    shardflow.profile(traces, tmp_path / "new", definitions="visualdl", baseline=tmp_path / "old")
    with opened(browser, tmp_path / "new" / "report.html", color_scheme="dark") as page:
        assert page.locator("img, b, i").count() == 0
        assert column(page, "kernels", 1) == [MARKUP]
        assert column(page, "baseline", 1) == ["Kernels", "Transfers", "Waiting", "Idle", MARKUP]
        assert "<i>rank-1.json is cut off" in page.locator("#warnings").inner_text()
        assert column(page, "ranks", 1) == ["0", "1 incomplete"]
        assert page.locator("#bars line.end").count() == 1  # The first step's kernels outlast it.


def test_one_rank_in_1024_can_be_seen_and_chosen(browser, tmp_path):
    traces = simulate(tmp_path / "traces", 1024, data_parallel(1024, {777: 30 * MS}), steps=3, recorded=False)
    report = shardflow.profile(traces, tmp_path, workers=1)
    assert [one.rank for one in report.stragglers] == [777]
    assert (tmp_path / "report.html").stat().st_size < 1_000_000
    with opened(browser, tmp_path / "report.html") as page:
        assert [page.evaluate(LIGHTNESS, rank) > 200 for rank in (0, 776, 777, 778, 1023)] == [0, 0, 1, 0, 0]
        assert page.locator("#worst .blamed").all_inner_texts() == ["rank 777 node97"]
        assert page.locator("#worst svg[role=img]").count() == 16
        assert page.evaluate("document.documentElement.scrollHeight") < 3200
        page.select_option("#rank", label="777 (straggler)")
        assert page.locator("#bars rect.waiting").first.get_attribute("height") == "0"
        page.locator("#ranks thead").get_by_text("Idle").click()
        assert page.locator("#ranks tbody td").first.inner_text() == "777 straggler"
