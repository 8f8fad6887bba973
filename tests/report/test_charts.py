"""What the charts draw, and what they name under a finger or a pointer."""

import pytest
from typer.testing import CliRunner

import traincast
from traces.profiles import Job, write
from traincast.cli.main import app
from traincast.report.sweeps.step_charts import Bar, bars_chart

PHONE = {"width": 390, "touch": True}


def test_thin_spans_are_drawn_wide_enough_to_see_and_as_long_as_they_last():
    bars = [Bar(0, at / 1000, (at + 1 / 6) / 1000, "send") for at in range(1000)]
    (trace,) = bars_chart(["network"], {"communication": ("red", bars)}, "").traces
    assert sum(trace["x"]) == pytest.approx(1000 / 6)  # in ms, of an axis of 1,000
    assert min(trace["x"]) > 3


def test_folded_passes_are_marked_as_left_out_in_every_lane():
    keys = {"workloads": "gpt-1.3b", "topology": "dgx-a100", "nodes": 1, "batch": 1, "accumulation": 16}
    results = traincast.run(keys | {"strategy": "fsdp", "zero_stage": 3})
    timeline = next(one for one in results.figures if any(trace.name == "left out" for trace in one.data))
    drawn = {trace.name: trace for trace in timeline.data}
    assert list(drawn["left out"].y) == list(timeline.layout.yaxis.tickvals)
    assert max(drawn["backward"].x) < 1e3 * results.table["step_s"][0] / 16


def test_on_a_phone_each_tap_names_its_own_plan_within_the_screen(tmp_path, open_page):
    links = [{"name": name, "price_per_hour": 1} for name in ("ethernet-10g", "infiniband-edr")]
    keys = {"study": "plan", "workloads": "vgg16", "samples": 1e7, "max_global_batch": 4096, "batch": 32}
    keys |= {"topology": {"extends": "aws-p3", "name": "a server with a long name"}, "strategy": "ddp"}
    traincast.run(keys | {"sweep": {"nodes": [2, 4, 8], "network.link": links}}, tmp_path)
    page = open_page(tmp_path / "report.html", **PHONE)
    chart = page.locator(".chart").first
    chart.scroll_into_view_if_needed()
    points = chart.evaluate(
        """chart => chart.data.filter(trace => trace.showlegend === false).flatMap(trace => trace.x.map((x, at) => {
            const {xaxis, yaxis} = chart._fullLayout, box = chart.getBoundingClientRect();
            return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(trace.y[at]),
                    trace.hovertext[at]];
        }))"""
    )
    axes = "chart => [chart._fullLayout.xaxis.range, chart._fullLayout.yaxis.range]"
    before = chart.evaluate(axes)
    assert len(points) == 6
    for x, y, name in points:
        page.touchscreen.tap(x, y)
        page.touchscreen.tap(x, y)
        tip = chart.locator(".hovertext").filter(has_text=name.replace("<br>", ""))
        box = tip.bounding_box(timeout=20_000)
        assert 0 <= box["x"] <= PHONE["width"] - box["width"]
    assert chart.evaluate(axes) == before


def test_inspect_marks_the_straggler_and_a_hidden_series_names_nothing(tmp_path, open_page):
    for rank in range(3):
        late = {"collective_us": 1000, "collective_delay_us": 3000} if rank == 2 else {"collective_us": 4000}
        write(tmp_path, Job(ddp=True, world=3, **late), rank)
    CliRunner().invoke(app, ["inspect", str(tmp_path), "-o", str(tmp_path / "page.html")], catch_exceptions=False)
    page = open_page(tmp_path / "page.html")
    marked = page.locator(".ytick", has_text="►").all_text_contents()
    assert marked == ["► straggler: rank 2", "► rank 2 compute", "► rank 2 collectives"]
    figure = page.locator("h2:text-is('Timeline') + figure")
    figure.scroll_into_view_if_needed()
    x, y = figure.locator(".chart").evaluate(
        """chart => {
            const [row, start, end] = JSON.parse(chart.nextElementSibling.textContent).spans.at(-1);
            const {xaxis, yaxis} = chart._fullLayout, box = chart.getBoundingClientRect();
            return [box.x + xaxis._offset + xaxis.l2p((start + end) / 2), box.y + yaxis._offset + yaxis.l2p(row)];
        }"""
    )
    page.mouse.move(x, y)
    assert figure.locator(".tip").inner_text().startswith("all-reduce")
    figure.locator(".legend .traces", has_text="collective").locator(".legendtoggle").click()
    page.wait_for_function("[...document.querySelectorAll('.chart')].some(c => c.data?.some(t => t.visible))")
    page.mouse.move(x, y)
    assert figure.locator(".tip").is_hidden()
