import csv

import pytest

from traincast.files.table import read_table
from traincast.runs.validation import PUBLISHED, cases, score, trials


@pytest.fixture(scope="module")
def published():
    return read_table(PUBLISHED).rows


def test_the_packaged_table_holds_the_published_ones(published, data):
    rows = [
        row for name in ("measurements", "more_measurements") for row in read_table(data / f"scaling/{name}.csv").rows
    ]
    columns = rows[0].table.columns.keys() - {"notes"}
    assert [[row.text(one) for one in columns] for row in published] == [
        [row.text(one) for one in columns] for row in rows
    ]


@pytest.mark.parametrize(
    ("protocol", "points"), [("one-gpu", 365), ("one-node", 243), ("two-nodes", 165), ("new-network", 59)]
)
def test_a_protocol_never_shows_a_point_that_it_holds_back(published, protocol, points):
    found = list(cases(published, protocol))
    assert sum(len(held) for _, held in found) == points
    assert not any(set(shown) & set(held) for shown, held in found)


def test_published_throughputs_are_predicted_from_one_gpu_as_well_as_the_manual_says(published):
    """Each source counts once. The other protocols take longer; `traincast validate` runs them."""
    result = score(list(trials(published, "one-gpu", workers=1)))
    assert result.median_error <= 0.115
    assert 0.72 <= result.coverage <= 0.90


def test_validate_draws_predicted_against_measured(tmp_path, traincast, open_page):
    traincast("validate", "--source", "llm-foundry", "--protocol", "two-nodes", "-o", tmp_path)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [row["gpus"] for row in rows] == ["32", "64", "128"] * 2
    page = open_page(tmp_path / "report.html")
    page.wait_for_selector(".chart .point")
    assert page.locator(".chart .point").count() == 2 * len(rows)


def test_validate_names_the_protocols(tmp_path, traincast):
    assert 'did you mean "one-gpu"' in traincast("validate", "--protocol", "onegpu", "-o", tmp_path, status=2).stderr


@pytest.fixture(scope="module")
def selene(tmp_path_factory, traincast):
    folder = tmp_path_factory.mktemp("selene")
    done = traincast("validate", "--source", "selene", "--protocol", "transformer-one-run", "-o", folder)
    assert "one run of a transformer" in done.stdout
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


EARLY_ZERO = ("sc21-175b-zero3", "sc21-530b-zero3")


def test_validate_scores_transformers_too(selene):
    assert len(selene) == 15
    assert all(abs(float(row["error"])) < 0.3 for row in selene if row["series"] not in EARLY_ZERO)


@pytest.mark.xfail(strict=True, reason="DeepSpeed's ZeRO-3 of 2021 is up to 2.3 times slower than predicted")
@pytest.mark.parametrize("series", EARLY_ZERO)
def test_zero_3_of_2021_is_predicted_from_one_run(selene, series):
    assert all(abs(float(row["error"])) < 0.3 for row in selene if row["series"] == series)
