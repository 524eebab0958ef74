"""torchrun's agent."""

import functools
from collections.abc import Callable
from typing import Any

from gradsync._compat.torch_private.api_check import require


def surround_agent(
    start: Callable[[Any, Callable[[], dict[int, Any]]], dict[int, Any]],
    monitor: Callable[[Callable[[], Any], Callable[[], Any], float], Any],
    before_shutdown: Callable[[], None],
) -> None:
    """Has torchrun's agent call these when it starts, looks at and ends its workers.

    Their arguments are `start(group, start_workers)` and `monitor(poll, check_health, grace)`.
    """
    from unittest.mock import patch

    from torch.distributed.launcher import api

    needed = [
        f"LocalElasticAgent._{name}" for name in ("start_workers", "monitor_workers", "shutdown")
    ]
    require(api, api.__name__, needed)
    launcher: Any = api

    class Agent(launcher.LocalElasticAgent):  # type: ignore[misc]
        def _rendezvous(self, worker_group: Any) -> None:
            # PyTorch publishes the address of the ranks' store only in a node's first round, so a
            # node that comes later would wait for it in vain. Without this cache, each round does.
            handler = worker_group.spec.rdzv_handler
            if hasattr(handler, "_bootstrap_store_info"):
                handler._bootstrap_store_info = None
            super()._rendezvous(worker_group)

        def _start_workers(self, worker_group: Any) -> dict[int, Any]:
            return start(worker_group, functools.partial(super()._start_workers, worker_group))

        def _monitor_workers(self, worker_group: Any) -> Any:
            poll = functools.partial(super()._monitor_workers, worker_group)

            def check_health() -> Any:
                with patch.object(self._pcontext, "wait", lambda *_: None):  # "All still run."
                    return poll()

            return monitor(poll, check_health, getattr(self, "_shutdown_timeout", 30))

        def _shutdown(self, *args: Any, **kwargs: Any) -> None:
            before_shutdown()
            super()._shutdown(*args, **kwargs)

    launcher.LocalElasticAgent = Agent
