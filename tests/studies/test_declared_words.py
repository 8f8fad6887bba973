"""A value that `--set` takes means the same in a table's cell."""

from typing import get_args

import pytest

from traincast.config.choices import Precision, StrategyName
from traincast.config.settings import Settings
from traincast.files.table import read_table
from traincast.runs.cells import SYNONYMS, Cells
from traincast.runs.columns import WORDS, stated_keys

SCHEMAS = Settings.model_json_schema()["properties"]


def choices_of(key):
    schemas = [SCHEMAS[key], *SCHEMAS[key].get("anyOf", ())]
    return [choice for schema in schemas for choice in schema.get("enum", ())]


CHOICES = {key: choices_of(key) for key in (*WORDS, "library") if choices_of(key)}
CHOICES |= {"strategy": get_args(StrategyName), "precision": get_args(Precision)}


@pytest.mark.parametrize("key", CHOICES)
def test_each_declared_choice_is_read_as_itself(tmp_path, key):
    path = tmp_path / "runs.csv"
    path.write_text(f"nodes,gpus,{key}\n" + "".join(f"2,16,{choice}\n" for choice in CHOICES[key]))
    rows = read_table(path, ["gpus"], SYNONYMS).rows
    assert [stated_keys(Cells(row)).get(key) for row in rows] == list(CHOICES[key])
