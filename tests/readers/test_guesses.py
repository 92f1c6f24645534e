"""Files that look like something else, or whose first rows tell too little."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import files
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import put, write

import fastlr

pytestmark = pytest.mark.usefixtures("one_fold")


def trained(command, name, *flags):
    result = command("train", name, "-o", "m", "-C", 1, *flags)
    assert result.status == 0, result.err
    return result.err


@pytest.mark.parametrize(
    ("times", "gap", "cell"), [(2, ",", ":00"), (40, ",", ":00"), (2, "\t", "")]
)
def test_times_of_day_are_no_svmlight(command, times, gap, cell):
    header = gap.join(["label"] * (gap == "\t") + [f"t{k}" for k in range(times)])
    cells = [gap.join([f"{k % 14 + 10}:30{cell}"] * times) for k in range(60)]
    rows = (f"{k % 2}\t{x}" if gap == "\t" else f"{x},{k % 2}" for k, x in enumerate(cells))
    put("rows", "\n".join([header + ",label" * (gap == ","), *rows]))
    assert "number: 't0'" in trained(command, "rows")
    assert len(command("predict", "m", "rows").rows) == 60


@pytest.mark.parametrize("form", ["{} | a:0.{} b", "{}\t|f a:0.{} b", "{} 2 'x | b a:{}"])
def test_vowpal_wabbit_with_blanks_at_the_bar(command, form):
    put("rows", "".join(form.format(k % 2, k) + "\n" for k in range(40)))
    assert "read as Vowpal Wabbit" in trained(command, "rows")


@pytest.mark.parametrize("form", ["{} | good film {}", "{}\t|f good film{}", "{} | at 10:3{} ok"])
def test_a_table_that_may_be_vowpal_wabbit_names_the_flag(command, form):
    put("rows", "".join(form.format(k % 2, k) + "\n" for k in range(40)))
    said = trained(command, "rows")
    assert "--format vw" in said
    assert "read as Vowpal" not in said


def test_the_tag_of_vowpal_wabbit(command):
    put("rows", "1 'a b|f x y\n".replace("a b", "a ") + "0 id7|f z:1\n\n1 2 |f x y\n" * 3)
    trained(command, "rows", "--format", "vw")
    rows = command("predict", "m", "rows", "--keep", "tag").rows
    assert [row["tag"] for row in rows] == ["a", *["id7", None] * 3]
    assert "--keep tag" in command("predict", "m", "rows", "--keep", "id").err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("% about, it\n" * 80 + "@relation r\n@attribute a real\n@data\n1,2\n", "is ARFF"),
        ("1 cost:0.5 1:2\n-1 cost:2 2:1\n", "SVM-light's cost:"),
        (b"FEA1\0\0\xff", "Feather's first format"),
        (
            gzip.compress(b"rows.csv".ljust(257, b"\0") + b"ustar\x0000", mtime=0),
            "is a tar archive",
        ),
        (gzip.compress(b"PAR1\x15\x04", mtime=0), "is a compressed Parquet file"),
        ("version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ],
)
def test_the_true_cause_is_named(command, content, message):
    assert message in command("train", put("rows", content), "-o", "m").err


def test_svmlight_behind_a_long_comment(command):
    assert "as svmlight" in trained(command, put("rows", "# a, b\n" * 80 + "1 1:2\n-1 2:1\n"))


@pytest.mark.parametrize("kind", ["json", "jsonl"])
def test_a_key_that_comes_late_is_named(command, kind, either_parser):
    rows = [{"label": k % 2, "a": k % 5, "b": "x"} for k in range(1500)]
    assert "warning" not in trained(command, write("rows", rows, kind))
    rows[1200:] = [row | {"late": 1} for row in rows[1200:]]
    assert "300 rows of rows have the key 'late'" in trained(command, write("rows", rows, kind))


def test_a_column_that_only_a_later_file_has_is_named(command):
    rows = [{"label": k % 2, "a": k % 5, "b": k % 3} for k in range(40)]
    write("parts/1.parquet", rows)
    write("parts/2.parquet", [row | {"late": 1} for row in rows])
    assert "later files have 'late'" in trained(command, "parts")


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["Bank transfer (automatic)", "Mailed check", "Credit card (automatic)"] * 20, "category"),
        ([f"March {k % 30 + 1}, {2020 + k // 30}" for k in range(60)], "date"),
    ],
)
def test_a_few_phrases_or_dates_are_not_the_text(command, cells, kind):
    rows = [{"paid": x, "a": k % 7, "b": k % 5, "label": k % 2} for k, x in enumerate(cells)]
    assert f"{kind}: 'paid'" in trained(command, write("rows.csv", rows))


def test_a_folder_of_training_and_test_files(command):
    for name in "train-0", "validation-0":
        write(f"all/{name}.parquet", files.rows())
    assert "both training and test files" in trained(command, "all")


def test_years_of_two_digits_that_come_out_far_ahead(command):
    rows = [{"born": f"3/25/{k + 40}", "a": k % 7, "label": k % 2} for k in range(50)]
    assert "as 2000 to 2068" in trained(command, write("rows.csv", rows))


def test_a_guessed_text_beside_many_columns_is_doubted(command):
    rows = files.rows(text="name", **{f"c{k}": lambda k: k / 7 for k in range(6)})
    assert "warning: rows.csv: took only 'name'" in trained(command, write("rows.csv", rows))


@pytest.mark.parametrize("saved", [b"<v></v>", b"<v>0</v>"])
def test_formulas_that_were_never_calculated(command, saved):
    rows = [["label", "a", "b"], *([k % 2, k % 7, f"=B{k + 2}*2"] for k in range(30))]
    with zipfile.ZipFile(io.BytesIO(files.workbook({"s": rows}))) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile("rows.xlsx", "w") as new:
        for name, content in members.items():
            new.writestr(name, content.replace(b"<v />", b"<v></v>").replace(b"<v></v>", saved))
    assert "30 cells hold formulas that were never calculated" in trained(command, "rows.xlsx")
    assert "formulas" not in trained(command, "rows.xlsx", "--column", "a=number")


def test_a_workbooks_escapes(tmp_path):
    rows = [["label", "text"], ["a", "one_x000A_two_x0009_max_x0020_"]]
    path = put(tmp_path / "rows.xlsx", files.workbook({"s": rows}))
    assert files.read(path) == [("a", "one\ntwo\tmax_x0020_")]


def test_a_json_object_past_the_limit(command, monkeypatch):
    monkeypatch.setattr("fastlr.settings.limits.LONGEST_LINE", 2 << 20)
    rows = [*files.rows(), {"label": "cake", "text": "é" * (1 << 20) + " and more"}]
    put("rows.json", json.dumps(rows, indent=1, ensure_ascii=False))
    assert "line 162: this object is damaged, or past the limit of 2 MiB" in (
        command("train", "rows.json", "-o", "m").err
    )


def test_parquet_times_that_python_lacks(tmp_path):
    steps = np.arange(60)
    columns = {
        "label": steps % 2,
        "exact": pa.array(1_700_000_000_123_456_789 + steps * 10**15, pa.timestamp("ns")),
        "far": pa.array(
            np.where(steps, 1_700_000_000_000 + steps * 10**9, 10**17), pa.timestamp("ms")
        ),
        "wait": pa.array(steps * 1_000_000_001, pa.duration("ns")),
        "all": pa.array([[k % 3 + 1] for k in range(60)], pa.list_(pa.timestamp("ns"))),
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    put(tmp_path / "pandas.py", "raise ImportError")
    code = (
        "from fastlr.cli.main import main;"
        "main(['train', 'rows.parquet', '-o', 'm']);"
        "main(['predict', 'm', 'rows.parquet', '--keep', 'exact', '--keep', 'far'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "1 cells of the column 'far' are no dates" in done.stderr
    assert json.loads(done.stdout.splitlines()[0])["exact"] == "2023-11-14 22:13:20.123456789"
    assert fastlr.load(tmp_path / "m").columns_["exact"] == "date"


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("married,age,height,kind", "{m},{k},1.{k},c{odd}", ()),
        ("1stFlr,How old is it?,kind", "{k}.5,{k},c{odd}", ()),
        ("smokes,drinks,age,kind", "Y,Y,{k}.5,c{odd}", ()),
        ("u,v,kind", "{k}.5,{k},c{odd},", ()),
        ('# a, "comment\n' * 60 + "u,v,kind", "{k}.5,{k},c{odd}", ("--label-column", 3)),
        ("u,v,kind", "{row},{k}.5,{k},c{odd}", ("--label-column", "kind")),
        ("2019,2020,kind", "{k}.5,{k},c{odd}", ("--label-column", "kind")),
    ],
)
def test_a_header_stands_out_over_numbers(command, header, row, flags):
    rows = [
        row.format(m=["married", "single"][k % 2], k=k * 7 % 40, odd=k % 3, row=k)
        for k in range(40)
    ]
    flags = flags or ("--label-column", header.count(",") + 1)
    said = trained(command, put("rows.csv", "\n".join([header, *rows])), *flags)
    assert "the label is column 'kind'" in said
    assert "40 rows, 3 classes" in said
