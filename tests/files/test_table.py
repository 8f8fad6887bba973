import contextlib
import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from traincast.errors import InputError
from traincast.files.table import MAX_ROWS, csv_text, read_table

REQUIRED = ("model", "gpus", "samples_per_s")
CLEAN = "model,gpus,samples_per_s\nvgg16,8,1250.5\nvgg16,1024,\n"


def read(tmp_path, content):
    path = tmp_path / "mesures d'été.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, REQUIRED)


def values(table):
    return [(row.text("model"), row.count("gpus"), row.optional_number("samples_per_s")) for row in table.rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t"),
        "model;gpus;samples_per_s;time, ms\nvgg16;8;1250,5\nvgg16;1024\n",
        "model,gpus,samples_per_s,notes; misc\nvgg16,8,1250.5,a; b; c; d\nvgg16,1024\n",
        f"```csv\n{CLEAN}```\n".replace("8", "\N{FULLWIDTH DIGIT EIGHT}"),
        "sep=;\nmodel;gpus;samples_per_s\nvgg16;8;1.250,5\nvgg16;1.024;\n",
        'model,gpus,samples_per_s\nvgg16,8,"1,250.5"\nvgg16,"1,024",n/a\n',
        "model;gpus;samples_per_s\nvgg16;8;1 250,50\nvgg16;1'024\n",
        'Runs, "March\n\n Model , GPUs ,Samples/s,Who\n,,,\n vgg16 , 8.0 ,1.2505e3,"a\nb"\n\nvgg16,1024,,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert values(read(tmp_path, content)) == [("vgg16", 8, 1250.5), ("vgg16", 1024, None)]


@pytest.mark.parametrize(("other", "expected"), [("2,5", 1.25), ("2.5", 1250), ("1,000,000", 1250)])
def test_other_cells_settle_a_number_with_two_readings(tmp_path, other, expected):
    assert values(read(tmp_path, f"model;gpus;samples_per_s\na;1;1,250\na;2;{other}"))[0][2] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model;gpus;samples_per_s\n\na;1;1,250", r":3: samples_per_s: .* could be 1.25 or 1250"),
        ("model;gpus;samples_per_s\na;1;1.250", "could be 1.25 or 1250"),
        ("model,gpus,samples_per_s\na,1,12,5", ":2: 4 cells under 3 headings"),
        ("model,gpus,samples_per_s\na,1,nan", "not a number"),
        ("model,gpus,samples_per_s\na,1,1e999", "finite"),
        ("model,gpus,samples_per_s\na,1,-3", "above zero"),
        ("model,gpus,samples_per_s\na,1.5,3", ":2: gpus: .* not a whole number"),
        ("model,gpus,samples_per_s\na,,3", ":2: gpus: this cell is empty"),
        ('model,gpus,samples_per_s\n"a,1,3\na,2,6', ":2: a quote opens"),
        ("model,gpus,GPUs,samples_per_s\na,1,1,3", "gpus: repeated column"),
        ("model,gpus,speed\na,1,3", "no column named samples_per_s"),
        ("model,gpus,samples_per_s\n", "no rows"),
        ("\n", "empty"),
        pytest.param("model,gpus,samples_per_s\n" + "a,1,1\n" * (MAX_ROWS + 1), "limit", id="too-long"),
    ],
)
def test_a_fault_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        values(read(tmp_path, content))


def test_formulas_are_written_as_text_and_read_back_unchanged(tmp_path):
    text = csv_text(REQUIRED, [["=1+1", 2, None], ["@a", "-3", float("nan")]])
    assert list(csv.reader(io.StringIO(text)))[1:] == [["'=1+1", "2", ""], ["'@a", "-3", ""]]
    assert [row.text("model") for row in read(tmp_path, text).rows] == ["=1+1", "@a"]


@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text(',;."\n\t 0e-x', max_size=6))
def test_a_damaged_table_gives_values_or_our_own_error(tmp_path_factory, at, cut, junk):
    with contextlib.suppress(InputError):
        table = read(tmp_path_factory.mktemp("table"), CLEAN[:at] + junk + CLEAN[at + cut :])
        assert all(gpus >= 1 for _, gpus, _ in values(table))


def test_a_guessed_code_page_is_named(tmp_path):
    (tmp_path / "names.csv").write_bytes("name,gpus\n東,8\n".encode("cp932"))
    with pytest.warns(UserWarning, match="names.csv was read as .*save it as UTF-8"):
        assert read_table(tmp_path / "names.csv").rows[0].count("gpus") == 8
