"""Prints results as they come, and keeps summary.json up to date in case the run is cut short."""

import json
import time


class Report:
    def __init__(self, out, device, host):
        """Writes no file if `out` is None."""
        self.results = []
        self._out = out
        self._began = time.monotonic()
        self._summary = {"verdict": "unfinished", "device": device, "host": host}
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            for stale in ("log.txt", "step-time.json", "trace.json"):
                (out / stale).unlink(missing_ok=True)
        for name, value in host.items():
            print(f"{name:9}{value}")
        print(flush=True)
        self._save()

    def add(self, group, name, status, detail=""):
        """`status` is "ok", "failed" or "skipped"."""
        self.results.append({"group": group, "name": name, "status": status, "detail": detail})
        label = status.upper() if status == "failed" else status
        line = f"{self._seconds():4.0f} s  {label:8}{group}: {name}"
        print(f"{line} ({detail})" if detail else line, flush=True)
        self._save()

    def count(self, status):
        return sum(result["status"] == status for result in self.results)

    def conclude(self, verdict, explanation):
        self._summary.update(verdict=verdict, explanation=explanation)
        self._save()
        print(f"gpu-check {verdict}: {explanation}")

    def _seconds(self):
        return round(time.monotonic() - self._began, 1)

    def _save(self):
        if self._out is not None:
            summary = {**self._summary, "seconds": self._seconds(), "checks": self.results}
            (self._out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
