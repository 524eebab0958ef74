"""The systemd unit, as far as it can be tried without systemd."""

import subprocess
from pathlib import Path

from gradsync._base.load import program

DEPLOY = Path(__file__).parents[3] / "deploy"


def test_the_unit_is_valid(tmp_path):
    unit = (DEPLOY / "gradsyncd.service").read_text()
    installed = tmp_path / "gradsyncd.service"
    installed.write_text(unit.replace("/usr/local/bin/gradsyncd", str(program("gradsyncd"))))
    result = subprocess.run(
        ["systemd-analyze", "verify", installed], capture_output=True, text=True
    )
    assert result.returncode == 0 and "gradsyncd" not in result.stderr, result.stderr
