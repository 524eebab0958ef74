"""One copy of deploy/compose.yaml's services."""

import json
import subprocess
import uuid
from pathlib import Path

from engine import run, succeeds, wait_for
from images import PREFIX, ROOT

WORKERS = ["worker-0", "worker-1", "worker-2"]
FOR_EVER = 1_000_000_000


class Stack:
    def __init__(self, scratch):
        self.name = f"{PREFIX}-{uuid.uuid4().hex[:8]}"
        self.secrets = scratch / "secrets"
        self.files = [ROOT / "deploy/compose.yaml", Path(__file__).with_name("offline.yaml")]
        self.env = {"IMAGES": PREFIX, "SECRETS": str(self.secrets)}
        self._compose = (
            ["docker", "compose"]
            if succeeds("docker", "compose", "version")
            else ["docker-compose"]
        )
        run(ROOT / "deploy/make-secrets", env=self.env)

    def compose(self, *words):
        files = [word for file in self.files for word in ("--file", file)]
        return run(*self._compose, "--project-name", self.name, *files, *words, env=self.env)

    def up(self, *services, **env):
        self.env.update({name: str(value) for name, value in env.items()})
        self.compose("up", "--detach", "--no-build", *services)

    def container(self, service):
        labels = {"project": self.name, "service": service}
        filters = [f"--filter=label=com.docker.compose.{k}={v}" for k, v in labels.items()]
        return run("docker", "ps", "--all", "--quiet", *filters).strip()

    def docker(self, *words):
        """Runs a docker command on a service's container. The last word is the service's name."""
        return run("docker", *words[:-1], self.container(words[-1]))

    def ending(self, service):
        """Waits for `service` to exit, and returns its exit code and output."""
        code = int(self.docker("wait", service))
        return code, self.output(service)

    def output(self, service):
        return run("sh", "-c", 'docker logs "$0" 2>&1', self.container(service))

    def ctl(self, *words):
        return run("docker", "exec", self.container("coordinator"), "gradsyncctl", *words)

    def jobs(self):
        return json.loads(self.ctl("jobs", "--json"))["jobs"]

    def findings(self):
        return [json.loads(line) for line in self.ctl("findings", "--json").splitlines()]

    def await_steps(self, count):
        """Waits until the live job has taken `count` steps, and returns that job."""
        return wait_for(
            lambda: next((j for j in self.jobs() if j["live"] and int(j["steps"]) >= count), None)
        )

    def down(self):
        for service in WORKERS:
            subprocess.run(
                ["docker", "rm", "--force", self.container(service)], capture_output=True
            )
        self.compose("down", "--volumes")
