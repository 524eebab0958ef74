"""Brings small results from a GPU to the host, without making the host wait for the GPU."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Readback:
    """A tensor that is on its way to the host, or a list that is there already."""

    def __init__(self, result: Tensor | list[Any]) -> None:
        self._copied: torch.cuda.Event | None = None
        self._result = result
        if isinstance(result, Tensor) and result.is_cuda:
            self._result = result.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(result.device).record_event()

    @property
    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> list[Any]:
        """Like `as_list`, for a caller that can afford to wait for the GPU."""
        if self._copied is not None:
            self._copied.synchronize()
        return self.as_list()

    def as_list(self) -> list[Any]:
        return self._result.tolist() if isinstance(self._result, Tensor) else self._result


class ReadbackQueue:
    """Calls back, in order, as results arrive. On the CPU that is at once."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Sequence[Readback], Callable[..., None]]] = deque()

    def add(self, readbacks: Sequence[Readback], callback: Callable[..., None]) -> None:
        """Calls `callback` with one list for each of `readbacks`, from this or a later `poll`."""
        self._waiting.append((readbacks, callback))
        self.poll()

    def poll(self) -> None:
        while self._waiting and all(each.has_arrived for each in self._waiting[0][0]):
            readbacks, callback = self._waiting.popleft()
            callback(*(each.as_list() for each in readbacks))
