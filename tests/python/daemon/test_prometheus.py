"""Debian's Prometheus scrapes the daemon, with the configuration and the rules in deploy/."""

import json
import shutil
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

from support.harness import PATIENCE, Command, free_port, wait_for
from support.stock_client import HOSTILE, ScriptedJob

DEPLOY = Path(__file__).parents[3] / "deploy/prometheus"


def test_prometheus_gets_a_jobs_figures_and_alerts_when_it_stops(tmp_path, daemon):
    (tmp_path / "token").write_text(daemon.made_token)
    configuration = (DEPLOY / "prometheus.yml").read_text().replace("15s", "200ms")
    configuration = configuration.replace("/run/secrets/admin-token", str(tmp_path / "token"))
    target = urllib.parse.urlsplit(daemon.dashboard).netloc
    (tmp_path / "prometheus.yml").write_text(configuration.replace("coordinator:29471", target))
    shutil.copy(DEPLOY / "alerts.yml", tmp_path)
    address = f"127.0.0.1:{free_port()}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with suppress(OSError), opener.open(url, timeout=PATIENCE) as answer:
            return json.load(answer)["data"]["result"]

    prometheus = Command(
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    )
    try:
        with ScriptedJob(daemon.address, HOSTILE, ranks=3) as job:
            for _ in range(4):
                job.step()
            (steps,) = wait_for(lambda: query("gradsync_job_steps_total == 4"))
            assert "<img src=x" in steps["metric"]["name"] and query("ALERTS") == []
            job.fail(2, "gone")
        (alert,) = wait_for(lambda: query('ALERTS{alertstate="firing"}'))
        labels = alert["metric"]
        assert (labels["alertname"], labels["kind"]) == ("GradsyncJobStopped", "rank-left")
    finally:
        prometheus.process.terminate()
        prometheus.wait()
