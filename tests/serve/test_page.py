"""The page in Chromium, on a desktop and on a touch phone."""

import json
import re
import shlex
from urllib.parse import urlsplit

import pytest

from traincast.serve.uploads import MAX_DROP_BYTES

SMALL = "model=llama-3-1b&topology=aws-p5&nodes=1&global_batch=32&tokens=10B"
on_both_screens = pytest.mark.parametrize("screen", ["desktop", "phone"])
slow = pytest.mark.frameworks


def press(page, locator):
    locator.tap() if page.evaluate("navigator.maxTouchPoints") else locator.click()


def button(page, name, at=0):
    press(page, page.get_by_role("button", name=name, exact=True).nth(at))


def wait_for(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()
    page.wait_for_selector("body:not(.waiting)")


def fill(page, key, text):
    page.locator(f'[data-key="{key}"] input').fill(text)


def choose(page, key, text):
    press(page, page.locator(f'[data-key="{key}"] button'))
    press(page, page.locator(".dash-dropdown-content").get_by_text(text, exact=True))


def command(page):
    return shlex.split(page.inner_text("#command"))[1:]


def drawn(page, name):
    page.wait_for_selector(f"#{name} .main-svg .trace", state="attached")
    return {one.get("name"): one for one in page.locator(f"#{name} .js-plotly-plot").evaluate("chart => chart.data")}


def numbers(text):
    return [float(one.replace(",", "")) for one in re.findall(r"\d[\d,]*\.?\d*", text)]


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.mark.parametrize("screen", ["desktop", pytest.param("phone", marks=slow)])
def test_the_page_shows_the_numbers_of_its_command(live_page, command_line, screen):
    page = live_page(screen=screen)
    choose(page, "topology", "aws-p4d")
    fill(page, "nodes", "8")
    fill(page, "sequence", "4096")
    wait_for(page, "#command", re.compile("aws-p4d --nodes 8 .*--sequence 4096"))
    (row,) = command_line(command(page))
    memory, speed, days, cost = page.locator(".tile").all_inner_texts()
    assert "Fits" in memory
    assert numbers(memory)[0] == pytest.approx(row["device_memory_bytes"] / 1e9, abs=0.05)
    for text, figure in ((speed, row["tokens_per_s"]), (days, row["train_s"] / 86400), (cost, row["train_cost"])):
        assert numbers(text)[0] in [float(f"{figure:.{digits}g}") for digits in (2, 3)]
    assert sum(part["x"][0] for part in drawn(page, "memory").values()) == pytest.approx(row["memory_bytes"] / 1e9)
    assert sum(part["x"][0] for part in drawn(page, "step").values()) == pytest.approx(row["step_s"], rel=1e-3)
    page.locator("#scaling .legendtext", has_text="8 nodes").wait_for()
    page.wait_for_selector("#scaling:not(:has([data-dash-is-loading]))")
    curve = drawn(page, "scaling")["predicted"]
    assert curve["x"] == [1, 2, 4, 8, 16, 32]  # 64 nodes cannot share 256 samples
    rows = command_line([*command(page), "--nodes", "1,2,4,8,16,32"])
    assert curve["y"] == pytest.approx([one["tokens_per_s"] for one in rows])
    assert fits_the_screen(page)


@slow
@on_both_screens
def test_a_bad_value_is_named_beside_its_control_and_a_job_too_large_gets_remedies(live_page, command_line, screen):
    page = live_page(f"{SMALL}&bucket_size=25", screen)
    assert "would be bytes" in page.inner_text('[data-key="bucket_size"] .fault')
    assert page.locator('[data-key="bucket_size"] .fault').is_visible()
    fill(page, "bucket_size", "")
    choose(page, "model", "llama-3-8b")
    wait_for(page, ".tile.bad", "Does not fit")
    wait_for(page, "#notes", "would fit with")
    assert not page.locator('[data-key="bucket_size"] .fault').is_visible()
    words = command(page)
    fill(page, "tp", "3")
    wait_for(page, '[data-key="tp"] .fault', command_line([*words, "--tp", "3"]))
    assert fits_the_screen(page)


@slow
def test_a_late_answer_does_not_replace_a_newer_one(live_page, served):
    page, held, path = live_page(SMALL), [], "/_dash-update-component"

    def is_older(request):
        return "nodes=2" in (request.post_data or "")

    page.route(re.compile(path), lambda route: held.append(route) if is_older(route.request) else route.continue_())
    with page.expect_request(is_older) as older:
        fill(page, "nodes", "2")
    _, late = served.request("POST", path, older.value.post_data, Content_Type="application/json")
    assert "on 2 x" in late
    fill(page, "nodes", "4")
    wait_for(page, "#title", "on 4 x")
    with page.expect_request_finished(is_older):
        held[0].fulfill(body=late, content_type="application/json")
    page.wait_for_timeout(500)
    assert page.inner_text("#title") == "llama-3-1b on 4 x aws-p5"


@slow
@on_both_screens
def test_the_best_layout_is_found_used_pinned_and_kept_in_the_address(live_page, command_line, screen):
    page = live_page(f"{SMALL}&tp=8", screen)
    button(page, "Pin this option")
    button(page, "Find the best layout")
    page.wait_for_selector("#searching progress")
    wait_for(page, "#found", "Run llama-3-1b")
    best, *_ = command_line(shlex.split(page.text_content("#found pre"))[1:])
    button(page, "Use")
    page.locator("#command").filter(has_not_text="--tp 8").wait_for()
    assert command_line(command(page))[0]["step_s"] == pytest.approx(best["step_s"])
    button(page, "Pin this option")
    page.locator("#pinned tbody tr").nth(1).wait_for()
    slower, faster = (numbers(text)[0] for text in page.locator('#pinned [data-label="Speed"]').all_inner_texts())
    assert slower < faster == pytest.approx(best["tokens_per_s"], rel=0.005)
    assert fits_the_screen(page)

    again = live_page(urlsplit(page.url).query, screen)
    again.wait_for_selector("#pinned table")
    for part in ("#command", "#tiles", "#pinned"):
        assert again.inner_text(part) == page.inner_text(part)
    with again.expect_download() as download:
        button(again, "Report")
    report = download.value.path().read_text()
    assert report.count("traincast predict llama-3-1b") == 2
    button(again, "Open")
    wait_for(again, "#command", "--tp 8")
    button(again, "Remove")
    again.locator("#pinned tbody tr").nth(1).wait_for(state="detached")


@slow
def test_a_search_shows_its_progress_and_can_be_cancelled(live_page):
    page = live_page("model=llama-3-70b&topology=dgx-h100&nodes=128&global_batch=2048&tp=8&pp=4")
    button(page, "Find the best layout")
    wait_for(page, "#progress", re.compile(r"Searching.*\d done"))
    button(page, "Cancel")
    wait_for(page, "#found", "The search was stopped.")
    assert not page.locator("#searching").is_visible()


@slow
def test_dropped_files_are_read_within_a_limit_and_their_names_stay_text(live_page, open_page, tmp_path):
    page, name = live_page(SMALL), "<img src=x></script><b>%{y}"
    (tmp_path / "huge.log").write_bytes(bytes(MAX_DROP_BYTES + 1))
    page.set_input_files("#drop input", tmp_path / "huge.log")
    wait_for(page, "#drop-fault", "files of more than 32 MB")
    config = {"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 6}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "lab.yaml").write_text(json.dumps({"extends": "dgx-a100", "name": name, "notes": name}))
    page.set_input_files("#drop input", [tmp_path / "config.json", tmp_path / "lab.yaml"])
    wait_for(page, "#command", "config.json -t lab.yaml")
    button(page, "Pin this option")
    wait_for(page, "#pinned", name)
    assert page.inner_text("#title") == f"your-model on 1 x {name}"
    wait_for(page, "#notes", name)
    with page.expect_download() as download:
        button(page, "Report")
    download.value.save_as(tmp_path / "report.html")
    report = open_page(tmp_path / "report.html")
    assert report.inner_text("h1") == page.inner_text("#title")
    assert page.locator("main img").count() == report.locator("main img").count() == 0


@slow
def test_a_model_with_dimensions_is_typed_and_other_keys_of_the_address_are_kept(live_page):
    page = live_page(f"{SMALL}&network.oversubscription=1&network.shape=leaf-spine&network.nodes_per_leaf=4")
    page.click('[data-key="model"] button')
    page.fill(".dash-dropdown-search", "llama-3-1b:layers=4")
    page.locator(".dash-dropdown-content").get_by_text("llama-3-1b:layers=4", exact=True).click()
    wait_for(page, "#command", re.compile("predict llama-3-1b:layers=4 .*--set network.shape=leaf-spine"))
