import importlib
import json
import os
import re
import sys
from pathlib import Path

import pytest
from support.harness import Command, launch, reports

ROOT = Path(__file__).parents[3]
needs_sst2 = pytest.mark.skipif(
    "SST2" not in os.environ, reason="set SST2 to a directory with SST-2's files"
)


def test_demo_learns_shows_the_missing_gradients_and_survives_a_kill():
    demo = Command(ROOT / "scripts" / "demo").wait()
    output = demo.output
    assert demo.code == 0 and len(found := reports(output)) == 2, output
    assert "(rank-died)" in found[0] and "resumed from step" in found[1]
    undisturbed, recovered = re.findall(r"the weights' hash is (\w+)", output)
    assert recovered == undisturbed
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
        ("quoted.tsv", '"""bad"", café"\t0\ngood\t1.0\n'.encode()),
        ("report.csv", 'Films;;\n\n;Label;Text\n7;0;"""bad"", café"\n8;1;good\n;1;Total'.encode()),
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


@pytest.mark.parametrize("label", ["NaN", "n/a", "positive", ""])
def test_first_row_without_a_class_is_no_header(tmp_path, read_examples, label):
    (tmp_path / "train.csv").write_text(f"dull,{label}\ngood,1\n")
    with pytest.raises(ValueError, match=r"train\.csv:1: "):
        read_examples(tmp_path / "train.csv")


def test_total_that_does_not_add_up_is_refused(tmp_path, read_examples):
    (tmp_path / "train.csv").write_text("good,1\nTotal,7\n")
    with pytest.raises(ValueError, match=r"train\.csv:2: .* may be a total"):
        read_examples(tmp_path / "train.csv")


@pytest.mark.long
@needs_sst2
def test_three_ranks_predict_exactly_what_one_process_does(tmp_path):
    words = ROOT / "examples" / "evaluate_sst2.py", Path(os.environ["SST2"], "dev.tsv")
    Command(sys.executable, *words, "--predictions", tmp_path / "one").succeed(patience=900)
    output = launch(*words, "--predictions", tmp_path / "three", ranks=3).succeed(patience=900)
    print(re.search("accuracy .*", output)[0])
    one, three = ((tmp_path / name).read_text().split() for name in ("one", "three"))
    assert len(one) == 872 and three == one


@pytest.mark.long
@needs_sst2
def test_trainer_has_the_loss_curve_that_it_has_under_torchrun(tmp_path):
    def curve(*launcher):
        files = [Path(os.environ["SST2"], name) for name in ("train.tsv", "dev.tsv")]
        script, out = ROOT / "examples" / "finetune_trainer.py", tmp_path / launcher[0]
        output = launch(script, *files, "--out", out, launcher=launcher).succeed(patience=1800)
        assert ("gradsync: " in output) == (launcher[0] == "gradsync")
        history = json.loads((out / "trainer_state.json").read_text())["log_history"]
        print(*launcher, "dev accuracy", history[-1]["eval_accuracy"])
        return [entry["loss"] for entry in history if "loss" in entry]

    ours, stock = curve("gradsync", "run"), curve("torchrun")
    gap = max(abs(a - b) for a, b in zip(ours, stock, strict=True))
    print(f"loss from {ours[0]:.3f} to {ours[-1]:.3f}; the curves differ by at most {gap:.1e}")
    assert len(ours) == 20 and gap < 1e-3 and ours[-1] < 0.8 * ours[0]


@pytest.mark.long
@needs_sst2
@pytest.mark.parametrize("script", ["finetune_bert.py", "finetune_fsdp.py"])
def test_fine_tuning_matches_torchrun(script):
    def accuracy(*launcher):
        job = launch(ROOT / "examples" / script, os.environ["SST2"], launcher=launcher)
        result = re.search(r"dev accuracy ([\d.]+)%.*", job.succeed(patience=1800))
        print(*launcher, result[0])
        return float(result[1])

    ours = accuracy("gradsync", "run")
    assert ours >= 80 and abs(ours - accuracy("torchrun")) <= 1


def test_the_readmes_script_ends_in_a_finding(tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "train.py").write_text(readme.split("```python\n")[1].split("```")[0])
    (finding,) = reports(launch(tmp_path / "train.py").wait().output)
    assert "error (rank-left): rank 1 finished after 99 steps" in finding
