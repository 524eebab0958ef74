"""Posts warnings and errors to the webhook of `--notify`.

The webhook's address is a credential, so no message here quotes it, or any part of it.
"""

import html
import json
import queue
import re
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from http import HTTPStatus

from gradsync._base.settings import setting
from gradsync._errors import Finding

VARIABLE = "GRADSYNC_NOTIFY"

_SECONDS_TO_ANSWER = 10
_SECONDS_BEFORE_ATTEMPTS = (0, 1, 5, 30)
_SECONDS_AT_EXIT = 3
# Discord takes 2,000 characters, and Slack splits a longer message in the middle of its code block.
_LONGEST_BODY = 1900


def message_text(severity: str, job: str, report: str) -> str:
    """Returns the text to post. `job` and `report` cannot become mentions, links or markup.

    Both go into a code block, which they cannot close. Some services look for mentions even there.
    """
    body = html.escape(f"job {job}\n{report}", quote=False)
    body = body.replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}")
    if len(body) > _LONGEST_BODY:
        body = re.sub(r"&\w*$", "", body[:_LONGEST_BODY]) + "\n..."
    return f"gradsync {severity}:\n```\n{body}\n```"


def check_url(url: str) -> str:
    """Returns `url`, or raises ValueError if it cannot be posted to."""
    with suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        is_plain = re.fullmatch(r"[!-~]+", url) and parts.username is None
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError(
        f"--notify and {VARIABLE} take an http:// or https:// address, in ASCII, with no spaces "
        "and no user name"
    )


def url_from_environment() -> str:
    """Returns the webhook's address, or "" if there is none. Raises ValueError for a bad one."""
    return check_url(url) if (url := setting(VARIABLE)) else ""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following a redirect would turn the POST into a GET, which succeeds and delivers nothing."""

    def redirect_request(self, *_: object) -> None:
        return None


class Notifier:
    """Posts on daemon threads, so no caller waits. With an empty `url`, it does nothing.

    Errors have a thread of their own, so that a backlog of warnings cannot hold one up.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._has_complained = False
        self._queues: dict[str, queue.SimpleQueue[str | None]] = {
            severity: queue.SimpleQueue() for severity in (("warning", "error") if url else ())
        }
        self._threads = [
            threading.Thread(target=self._serve, args=[texts], name="gradsync", daemon=True)
            for texts in self._queues.values()
        ]
        for thread in self._threads:
            thread.start()

    def post_finding(self, finding: Finding) -> None:
        """Posts `finding`, unless it is only a note."""
        self.post(finding.severity, finding.job, finding.text)

    def post(self, severity: str, job: str, report: str) -> None:
        if severity in self._queues:
            self._queues[severity].put(message_text(severity, job, report))

    def close(self) -> None:
        """Waits a few seconds at most for the messages that have not been delivered yet."""
        deadline = time.monotonic() + _SECONDS_AT_EXIT
        for texts in self._queues.values():
            texts.put(None)
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        if any(thread.is_alive() for thread in self._threads):
            self._complain(f"it has not taken the last message within {_SECONDS_AT_EXIT} s")

    def _serve(self, texts: queue.SimpleQueue[str | None]) -> None:
        while (text := texts.get()) is not None:
            self._deliver(json.dumps({"text": text}).encode())

    def _deliver(self, body: bytes) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "gradsync"}
        opener = urllib.request.build_opener(_NoRedirects)
        for pause in _SECONDS_BEFORE_ATTEMPTS:
            time.sleep(pause)
            try:
                request = urllib.request.Request(self._url, body, headers)
                opener.open(request, timeout=_SECONDS_TO_ANSWER).close()
                return
            except urllib.error.HTTPError as refusal:
                problem = f"it answers with HTTP status {refusal.code}"
                if refusal.code < 500 and refusal.code != HTTPStatus.TOO_MANY_REQUESTS:
                    break
            except urllib.error.URLError as error:
                problem = _describe(error.reason)
            except Exception as error:
                # The request has gone out, so another attempt might show the message twice.
                problem = _describe(error)
                break
            self._complain(f"{problem}; trying again")
        self._complain(problem)

    def _complain(self, problem: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            print(f"gradsync: cannot post to the webhook of --notify: {problem}", file=sys.stderr)


def _describe(error: object) -> str:
    """Describes a failed request without the error's own message, which may quote the address."""
    reason = getattr(error, "reason", None) or getattr(error, "strerror", None)
    return reason if isinstance(reason, str) else type(error).__name__
