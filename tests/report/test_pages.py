import csv
from pathlib import Path

import pytest
import yaml

import traincast

EXPERIMENTS = sorted(path.stem for path in (Path(__file__).parents[2] / "experiments").glob("*.yaml"))
VISIBLE = "[...document.querySelectorAll('.chart')].filter(chart => chart.checkVisibility())"


def charts(page):
    return page.evaluate(f"{VISIBLE}.map(chart => chart.data && chart.querySelector('svg') ? chart.data : null)")


def page_of(folder, **keys):
    (folder / "study.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    traincast.run(folder / "study.yaml", folder / "out")
    return folder / "out/report.html"


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_ready_made_experiment_draws_its_report_on_a_phone(name, tmp_path, open_page):
    table = traincast.run(name, tmp_path).table
    assert "error" not in table or table["error"].isna().all()
    page = open_page(tmp_path / "report.html", width=390, touch=True)
    assert page.locator("table, .chart").first.bounding_box()["y"] < 700
    assert charts(page)
    assert all(charts(page))
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_drop_down_shows_another_workload(tmp_path, open_page):
    page = open_page(page_of(tmp_path, workloads=["resnet50", "vgg16"], topology="aws-p3", sweep={"nodes": [1, 2]}))
    page.locator("select").first.select_option("vgg16")
    drawn = next(trace for trace in charts(page)[1] if trace.get("name") == "predicted")
    assert drawn["y"] == pytest.approx(traincast.predict("vgg16", "aws-p3", [1, 2])["samples_per_s"].tolist())
    page.emulate_media(media="print")
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.parametrize("screen", [{}, {"width": 390, "touch": True}], ids=["desktop", "phone"])
def test_a_wide_sweep_has_its_best_options_and_controls_over_two_charts(tmp_path, open_page, screen):
    sweep = {
        "nodes": [1, 2],
        "network.link": ["roce-25g", "roce-100g"],
        "batch": [8, 16, 32, 64],
        "node.nics": [1, 2, 4, 8],
    }
    page = open_page(page_of(tmp_path, workloads="resnet50", topology="dgx-a100", sweep=sweep), **screen)
    assert "The best of 32 options" in page.inner_text("main")
    page.get_by_label("batch").select_option("32")
    page.get_by_label("node.nics").select_option("4")
    _, speed, _ = charts(page)
    (drawn,) = (trace for trace in speed if trace.get("name") == "roce-25g")
    expected = traincast.predict(
        "resnet50", "dgx-a100", [1, 2], {"batch": 32, "node.nics": 4, "network.link": "roce-25g"}
    )
    assert drawn["y"] == pytest.approx(expected["samples_per_s"].tolist())


def test_names_stay_text_in_the_page_its_charts_and_the_table(tmp_path, open_page):
    name, link = "=1+1 </script><i>mine</i>", '<a href="x">wire</a> %{y}'
    links = [{"name": link, "transport": "rdma", "bandwidth": "1G"}, "roce-25g"]
    workloads = [{"workload": "alexnet", "name": name}]
    page = open_page(
        page_of(tmp_path, title=name, workloads=workloads, topology="dgx-a100", nodes=2, sweep={"network.link": links})
    )
    assert page.locator("h1").inner_text() == name
    assert page.locator("main i, .legend a").count() == 0
    assert page.locator(".legendtext").first.text_content() == link
    with (tmp_path / "out/results.csv").open() as file:
        assert next(csv.DictReader(file))["workload"] == "'" + name
