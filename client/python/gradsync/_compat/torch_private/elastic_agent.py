"""Extends torchrun's agent, the object that starts and watches the ranks of one node."""

import functools
from collections.abc import Callable
from typing import Any

from gradsync._compat.torch_private.api_check import require


def surround_agent(
    start: Callable[[Any, Callable[[], dict[int, Any]]], dict[int, Any]],
    monitor: Callable[[Callable[[], Any], Callable[[], Any], float], Any],
    before_shutdown: Callable[[], None],
) -> None:
    """Makes torchrun's agent call these functions.

    - `start(group, start_workers)` takes the place of each start of the ranks.
    - `monitor(poll, check_health, grace_seconds)` takes the place of each periodic check of the
      ranks. `poll` is torchrun's own check, which collects exits and ends all ranks if one has
      failed. `check_health` is the same check, made as if no rank had exited.
    - `before_shutdown()` is called before the agent ends the ranks.
    """
    # Only the launcher needs these, and every rank imports this module.
    from unittest.mock import patch

    from torch.distributed.launcher import api

    needed = [
        f"LocalElasticAgent._{name}" for name in ("start_workers", "monitor_workers", "shutdown")
    ]
    require(api, api.__name__, needed)
    launcher: Any = api

    class Agent(launcher.LocalElasticAgent):  # type: ignore[misc]
        def _rendezvous(self, worker_group: Any) -> None:
            # PyTorch publishes the address of the ranks' store only in a node's first round of
            # rendezvous, and then caches it. A node that joins in a later round would wait for the
            # address in vain. Clearing the cache makes every round publish it.
            handler = worker_group.spec.rdzv_handler
            if hasattr(handler, "_bootstrap_store_info"):
                handler._bootstrap_store_info = None
            super()._rendezvous(worker_group)

        def _start_workers(self, worker_group: Any) -> dict[int, Any]:
            return start(worker_group, functools.partial(super()._start_workers, worker_group))

        def _monitor_workers(self, worker_group: Any) -> Any:
            poll = functools.partial(super()._monitor_workers, worker_group)

            def check_health() -> Any:
                # A `wait` that returns None tells the agent that all ranks are still running.
                with patch.object(self._pcontext, "wait", lambda *_: None):
                    return poll()

            return monitor(poll, check_health, getattr(self, "_shutdown_timeout", 30))

        def _shutdown(self, *args: Any, **kwargs: Any) -> None:
            before_shutdown()
            super()._shutdown(*args, **kwargs)

    launcher.LocalElasticAgent = Agent


def surround_rank_start(
    substitute: Callable[[int, tuple[str, ...], dict[str, str]], Any | None],
) -> None:
    """Makes torchrun call `substitute(local_rank, command, environment)` for each rank.

    If that returns a `Popen`, torchrun takes it for the rank and starts no process. It is not
    called for a rank whose output torchrun redirects.
    """
    from torch.distributed.elastic.multiprocessing import subprocess_handler

    require(subprocess_handler, subprocess_handler.__name__, ["SubprocessHandler._popen"])
    handler: Any = subprocess_handler.SubprocessHandler
    start = handler._popen

    def popen(self: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
        is_redirected = self._stdout or self._stderr
        ready = None if is_redirected else substitute(self.local_rank_id, args, env)
        return ready or start(self, args, env)

    handler._popen = popen
