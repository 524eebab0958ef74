import importlib
import os
import re
from pathlib import Path

import pytest
from harness import Command, launch

ROOT = Path(__file__).parents[2]


def test_demo_learns_and_shows_the_missing_gradients():
    output = Command(ROOT / "scripts" / "demo").succeed()
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 93
    assert re.search(r"never used.*\n +decoder\.", output) and "exits.2." in output


@pytest.fixture
def read_examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("labelled_text").read_examples


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.tsv", '"bad", café\t0\ngood\t1'.encode()),
        ("windows.tsv", 'text\tlabel\r\n"bad", café\t0\r\n\r\ngood\t1\t\r\n'.encode("utf-8-sig")),
        ("unicode.txt", '"bad", café\t0\r\ngood\t1\r\n'.encode("utf-16")),
        ("sheet.csv", '"""bad"", café",0\n,\ngood, 1\n'.encode()),
    ],
)
def test_tables_are_read_as_people_save_them(tmp_path, read_examples, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_examples(tmp_path / name) == [('"bad", café', 0), ("good", 1)]


@pytest.mark.parametrize("line", [b"no class", b"text\tpositive", b"a\tb\t1", b"caf\xe9\t1"])
def test_bad_line_is_named(tmp_path, read_examples, line):
    (tmp_path / "train.tsv").write_bytes(b"good\t1\n\n" + line)
    with pytest.raises(ValueError, match=r"train\.tsv:3: "):
        read_examples(tmp_path / "train.tsv")


@pytest.mark.long
@pytest.mark.skipif("SST2" not in os.environ, reason="set SST2 to a directory with SST-2's files")
def test_fine_tuning_matches_torchrun():
    def accuracy(*launcher):
        job = launch(ROOT / "examples" / "finetune_bert.py", os.environ["SST2"], launcher=launcher)
        result = re.search(r"dev accuracy ([\d.]+)%.*", job.succeed(patience=1800))
        print(*launcher, result[0])
        return float(result[1])

    ours = accuracy("gradsync", "run")
    assert ours >= 80 and abs(ours - accuracy("torchrun")) <= 1
