import csv

import pytest

from firmware_gen.report.csv_file import write_csv


def write_and_read_cell(path, value):
    write_csv(path, ["value", "other"], [{"value": value, "other": 1, "omitted": 2}])
    with path.open(encoding="utf-8", newline="") as file:
        header, (cell, _) = csv.reader(file)
    assert header == ["value", "other"]
    return cell


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1"])
def test_formulas_are_escaped(text, tmp_path):
    assert write_and_read_cell(tmp_path / "rows.csv", text) == f"'{text}"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('葉, "a"\n=b', '葉, "a"\n=b'),
        ("caf\udce9.png", "caf\\udce9.png"),
        (-0.5, "-0.5"),
        (True, "true"),
        (False, "false"),
        (None, ""),
    ],
)
def test_other_values_are_written_as_text(value, expected, tmp_path):
    assert write_and_read_cell(tmp_path / "rows.csv", value) == expected
