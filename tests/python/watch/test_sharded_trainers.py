"""Trainer and Accelerate over FSDP2 and DeepSpeed, against themselves under torchrun."""

import re
from pathlib import Path

import pytest
from support.harness import launch

SCRIPT = Path(__file__).with_name("sharded_trainers.py")


@pytest.mark.long
@pytest.mark.parametrize("trainer", ["trainer", "accelerate"])
@pytest.mark.parametrize(
    ("framework", "summary"),
    [
        ("fsdp", "12 steps on 2 ranks under FSDP2"),
        ("deepspeed", "24 steps on 2 ranks under DeepSpeed ZeRO-2"),
    ],
)
def test_same_loss_as_under_torchrun_and_no_finding(tmp_path, trainer, framework, summary):
    ours = launch(SCRIPT, trainer, framework, tmp_path / "ours").succeed()
    stock = launch(SCRIPT, trainer, framework, tmp_path / "stock", launcher=["torchrun"]).succeed()
    assert f'gradsync: "BertForSequenceClassification" took {summary}\n' in ours
    assert "not watched" not in ours
    assert re.search("final loss .*", ours)[0] == re.search("final loss .*", stock)[0]
