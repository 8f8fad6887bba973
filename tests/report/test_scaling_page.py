"""The page of a scaling study, in Chromium at a desktop's size and on a touch phone."""

import pytest
import yaml

import traincast

DESKTOP, PHONE = {"width": 1200}, {"width": 390, "touch": True}
LINKS = ["ethernet-25g", "ethernet-100g", "roce-100g", "infiniband-edr"]
PIPELINE = {
    "workloads": "gpt-1.3b",
    "topology": "dgx-a100",
    "nodes": 1,
    "tp": 2,
    "pp": 4,
    "batch": 1,
    "accumulation": 8,
}


def written(folder, **keys):
    (folder / "study.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return traincast.run(folder / "study.yaml", folder), folder / "report.html"


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    keys = {"workloads": ["resnet50", "vgg16"], "topology": "dgx1-v100", "node.nics": 1}
    return written(tmp_path_factory.mktemp("networks"), **keys, sweep={"nodes": [1, 4], "network.link": LINKS})


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    return written(tmp_path_factory.mktemp("pipeline"), **PIPELINE)


def chart_under(page, heading):
    return page.locator(f"h3:text-is('{heading}'):visible").locator(
        "xpath=following::figure[not(ancestor::*[@hidden])][1]"
    )


def traces(figure):
    return {trace.get("name"): trace for trace in figure.locator(".chart").evaluate("chart => chart.data")}


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_first_screen_has_the_answer_and_its_table_and_nothing_is_cut_off(networks, open_page, screen):
    results, path = networks
    page = open_page(path, **screen)
    assert page.locator(".answer").inner_text() == results.summary.splitlines()[0]
    table = page.locator("table").first
    assert table.bounding_box()["y"] < 500
    assert page.locator(".wide:visible").evaluate_all("all => all.every(box => box.scrollWidth <= box.clientWidth + 1)")
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
    assert table.locator("th").all_text_contents() == ["", "Least network", *LINKS]
    assert table.locator("td:first-child").all_text_contents() == ["resnet50", "vgg16"]
    assert f"choose {page.locator('tr.marked td:first-child').first.text_content()}" in results.summary
    legend = page.locator("figure").first.locator(".keys button" if screen is PHONE else ".legendtext")
    assert legend.all_text_contents() == LINKS
    boxes = [entry.bounding_box() for entry in legend.all()]
    assert all(one["x"] >= 0 and one["x"] + one["width"] <= screen["width"] for one in boxes)
    toolbars = [bar.bounding_box() for bar in page.locator("figure").first.locator(".modebar").all()]
    assert all(one["x"] + one["width"] <= bar["x"] for one in boxes for bar in toolbars)


def test_on_a_phone_a_swipe_over_a_chart_scrolls_and_a_tap_on_the_legend_hides_a_series(networks, open_page):
    page = open_page(networks[1], **PHONE)
    figure = page.locator("figure").first
    figure.locator(".keys button").first.tap()
    start = page.evaluate("scrollY")
    assert traces(figure)[LINKS[0]]["visible"] == "legendonly"
    axis = "chart => chart._fullLayout.yaxis.range"
    before, box = figure.locator(".chart").evaluate(axis), figure.locator(".nsewdrag").bounding_box()
    x, y, touch = box["x"] + box["width"] / 2, box["y"] + box["height"] - 10, page.context.new_cdp_session(page)
    for kind, moved in [("touchStart", 0), *(("touchMove", by) for by in range(20, 140, 20))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - moved}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {start + 50}")
    assert figure.locator(".chart").evaluate(axis) == before


def test_a_drop_down_keeps_its_choice_when_another_changes(networks, open_page):
    results, path = networks
    page = open_page(path)
    page.locator("label:visible:has-text('With') select").select_option("roce-100g")
    page.locator("label:visible:has-text('Show') select").select_option("vgg16")
    assert page.locator("label:visible:has-text('With') select").input_value() == "roce-100g"
    row = results.table.query("workload == 'vgg16' and nodes == 4 and `network.link` == 'roce-100g'").iloc[0]
    last = traces(chart_under(page, "Step timeline"))["optimizer"]
    assert last["base"][-1] + last["x"][-1] == pytest.approx(1e3 * row["step_s"])


def test_curves_that_coincide_show_through_one_another(networks):
    efficiency = next(one for one in networks[0].figures if one.layout.yaxis.title.text == "Efficiency (%)")
    drawn = {trace.name: trace for trace in efficiency.data}
    below, above = drawn["roce-100g"], drawn["infiniband-edr"]
    assert above["y"] == pytest.approx(below["y"], rel=0.01)
    assert above["line"]["dash"] not in ("solid", below["line"]["dash"])
    assert above["marker"]["size"] < below["marker"]["size"]


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_timeline_names_the_bar_under_the_pointer_at_either_end_of_it(networks, open_page, screen):
    page = open_page(networks[1], **screen)
    figure = chart_under(page, "Step timeline")
    figure.scroll_into_view_if_needed()
    bars = figure.locator(".barlayer .trace").nth(list(traces(figure)).index("communication")).locator("path")
    boxes = [box for bar in bars.all() if (box := bar.bounding_box())["width"] > 12]
    names = []
    for box in boxes:
        for x in (box["x"] + 2, box["x"] + box["width"] - 2):
            (page.touchscreen.tap if screen is PHONE else page.mouse.move)(x, box["y"] + box["height"] / 2)
            names.append(figure.locator(".tip:visible").inner_text())
    assert len(set(names)) == len(boxes) > 2
    assert names[::2] == names[1::2] and all(name.startswith("all-reduce bucket") for name in names)


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_split_model_shows_its_pipeline_its_axes_and_its_memory(pipeline, open_page, screen):
    results, path = pipeline
    page, row = open_page(path, **screen), results.table.iloc[0]
    text = page.locator("main").inner_text()
    assert all(words in text for words in (f"{row['mfu']:.1%}", f"{row['tokens_per_s']:,.0f}", "Tensor (tp)", "NVLink"))
    assert {trace["type"] for trace in traces(chart_under(page, "Throughput against ideal")).values()} == {"bar"}
    timeline = traces(chart_under(page, "Step timeline"))
    for stage in range(4):  # each row is filled once
        filled = sum(
            x for trace in timeline.values() for x, y in zip(trace["x"], trace["y"], strict=True) if y == stage
        )
        assert filled == pytest.approx(1e3 * row["step_s"], rel=1e-3)
    colours = [trace["marker"]["color"] for trace in timeline.values()]
    parts = traces(chart_under(page, "Where the step\\'s time goes"))
    assert colours.count(parts["pipeline bubble"]["marker"]["color"]) == 1
    assert timeline["bubble"]["marker"]["color"] == parts["pipeline bubble"]["marker"]["color"]
    by_stage = list(zip(*(trace["x"] for trace in traces(chart_under(page, "Memory of a GPU")).values()), strict=True))
    assert len(by_stage) == 4 and max(map(sum, by_stage)) == pytest.approx(row["memory_bytes"] / 1e9)
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
