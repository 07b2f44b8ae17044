"""The text that is read is the text in the file."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from tam import TamError
from tam.data.corpus import Files
from tam.data.delimited import read_column
from tam.support.text import COMPRESSIONS, zstd

TEXTS = ['"Hello," she said; twice', "None", "007", "2020-01-01", "two\nlines\tand café", " NA "]


def read(path, field="body"):
    return Files(path, field).documents("train")


def as_table(delimiter, above=""):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(
        [("id", "Body"), *enumerate(TEXTS)]
    )
    return above + out.getvalue()


def write(path):
    rows = [{"id": i, "body": text} for i, text in enumerate(TEXTS)]
    texts = {
        ".csv": as_table(","),
        ".tsv": as_table("\t"),
        ".json": json.dumps(rows, indent=1),
        ".jsonl": "".join(json.dumps(row) + "\n" for row in rows),
    }
    if path.suffix in texts:
        path.write_bytes(texts[path.suffix].encode())
    elif path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    else:
        datasets.Dataset.from_list(rows).save_to_disk(path.with_suffix(""))
        next(path.with_suffix("").glob("*.arrow")).rename(path)
    return path


def compressed(path, suffix):
    with {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}[suffix].open(
        packed := Path(f"{path}{suffix}"), "wb"
    ) as file:
        file.write(path.read_bytes())
    return packed


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow"])
def test_every_format_gives_the_same_rows_compressed_or_not(tmp_path, suffix):
    path = write(tmp_path / f"rows{suffix}")
    assert read(path.rename(tmp_path / f"rows [1]{suffix}")) == TEXTS
    for packing in COMPRESSIONS:
        packed = compressed(tmp_path / f"rows [1]{suffix}", packing)
        assert read(packed) == TEXTS
        packed.write_bytes(packed.read_bytes()[:-12])
        with pytest.raises(TamError, match="Cannot read all of"):
            read(packed)


@pytest.mark.parametrize(
    ("content", "want"),
    [
        (as_table(";", above="sep=;\nMy corpus\n\n") + ";\n\n", TEXTS),
        ('body\n"Hello," she said\n', ['"Hello," she said']),
        ('id, body\n1, "one, two"\n2, three\n', ["one, two", "three"]),
        ("body\none, two\n\nthree; four\n", ["one, two", "three; four"]),
        ('id\tbody\n1\t"Hello," she said\n2\t5" long\n', ['"Hello," she said', '5" long']),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_people_save_it(tmp_path, content, want, encoding):
    (tmp_path / "a.csv").write_bytes(content.encode(encoding))
    assert read(tmp_path / "a.csv") == want


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,words\n1,a", "no column 'body': it begins 'id,words'"),
        ("a.csv", "id,body\n1,a\n2,b,c", "line 3: 3 cells under 2 headers"),
        ("a.csv", 'id,body\n1,"a\n2,b', "line 2: not valid CSV"),
        ("a.csv", "id,body\n", "is empty"),
        ("a.csv", "id,part,words\n1,body,a\n2,head,b", "no column 'body'"),
        ("a.json", '{\n"rows": []\n}', "no field 'body'. It has: rows"),
        ("a.zip", "PK", "Unpack it"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(TamError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("suffix", "save"), [(".parquet", pq.write_table), (".arrow", feather.write_feather)]
)
def test_other_columns_do_not_matter(tmp_path, suffix, save):
    tags = pa.array([[("a", 1)]] * len(TEXTS), pa.map_(pa.string(), pa.int32()))
    save(pa.table({"tags": tags, "body": TEXTS}), path := tmp_path / f"a{suffix}")
    assert read(path) == TEXTS
    with pytest.raises(TamError, match=r"no field 'text'\. It has: tags, body"):
        read(path, "text")


def test_a_folder_reads_no_copy_in_silence(tmp_path):
    compressed(write(tmp_path / "a.csv"), ".gz")
    with pytest.warns(UserWarning, match=r"a.csv.gz \(also there unpacked\)"):
        assert read(tmp_path) == TEXTS
    (tmp_path / "a.csv").unlink()
    write(tmp_path / "a.jsonl")
    with pytest.warns(UserWarning, match=r"a.jsonl \(a copy of a.csv.gz\)"):
        assert read(tmp_path) == TEXTS
    (tmp_path / "a.jsonl").rename(tmp_path / "valid.jsonl")
    with pytest.raises(TamError, match="hold the same text, for two splits"):
        read(tmp_path)
    (tmp_path / "valid.jsonl").unlink()
    (tmp_path / "a.md").write_text("Other words")
    with pytest.raises(TamError, match="has a in several formats"):
        read(tmp_path)


def test_a_folder_names_every_file_that_it_leaves_out(tmp_path):
    write(tmp_path / "a.csv")
    (tmp_path / ".git").mkdir()
    for name in ("b.rst", "README.md", "c.html", "authors.csv", ".git/x", ".git/y"):
        (tmp_path / name).write_text("words")
    with pytest.warns(UserWarning, match="Left out") as said:
        assert read(tmp_path) == [*TEXTS, "words"]
    assert str(said[0].message).partition(": ")[2] == (
        ".git (hidden), README.md (about the data), authors.csv (no column 'body'), "
        "c.html (not a known format)."
    )


def test_a_byte_order_mark_is_dropped_before_a_row_and_kept_within_a_cell(tmp_path):
    (path := tmp_path / "a.csv").write_text('\ufefftext,n\n"a\n\ufeffb",1\n\ufeff"c, d",2\n')
    assert list(read_column(path, "text")) == ["a\n\ufeffb", "c, d"]
