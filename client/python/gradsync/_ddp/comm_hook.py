"""Has a script's communication hook reduce a set's dense gradients.

Every rank must make the hook's collectives in one order, on the same side of the step's report. A
hook without state gets its buckets before the report, during backward if it can, and a late one
again afterwards. Any other hook gets each bucket exactly once, after the verdict.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._base import frames
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp.hook_buckets import Bucket, Layout, Sizing
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._errors import UnsupportedError
from gradsync._observe.waiting import PendingCall

_PYTORCH_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."
_AVERAGING = {f"{_PYTORCH_HOOKS}{name}" for name in ("default_hooks", "powerSGD_hook")}
_STEPPING = {f"{_PYTORCH_HOOKS}{name}" for name in ("ddp_zero_hook", "optimizer_overlap_hooks")}


class Hook:
    def __init__(self, state: object, function: Callable[..., Any], sizing: Sizing) -> None:
        if not callable(function):
            raise TypeError("Communication hook must be callable.")
        self.name = frames.as_text(getattr(function, "__qualname__", type(function).__name__))
        self._home = getattr(function, "__module__", "")
        if self._home in _STEPPING:
            raise UnsupportedError(
                f"the hook {self.name} steps an optimizer inside backward, which is not supported"
            )
        self._state, self._function = state, function
        self._is_stateless = state is None or isinstance(state, dist.ProcessGroup)
        self._layout = Layout(sizing)
        self._sent: dict[int, tuple[Bucket, torch.futures.Future[Any]]] = {}  # By position.
        self._latest: torch.futures.Future[Any] | None = None
        self._overlaps = True
        self._may_launch = False
        self._ready: set[int] = set()
        self._streams: set[int] = set()

    def keeps_replicas_equal(self, group: dist.ProcessGroup) -> bool:
        """Known only of PyTorch's own averaging hooks. Others may let replicas part on purpose."""
        over = getattr(self._state, "process_group", self._state) or dist.group.WORLD
        return self._home in _AVERAGING and "wrapper" not in self.name and over is group

    # During backward

    def begin_backward(self) -> None:
        self._may_launch = False
        self._ready.clear()
        self._streams.clear()

    def allow_launch(self, parameters: ParameterSet) -> None:
        self._may_launch = self._overlaps and self._precedes_report(parameters)
        self._launch_ready(parameters, patiently=False)

    def hold(self, parameters: ParameterSet) -> None:
        """Other communication is about to begin, so what has left must not depend on timing."""
        if self._may_launch:
            self._launch_ready(parameters, patiently=True)
            self._settle(parameters)
        self._may_launch = False

    def arrive(self, parameters: ParameterSet, index: int, stream: int) -> None:
        self._streams.add(stream)
        if index in self._ready or len(self._streams) > 1:
            self._overlaps = self._may_launch = False
        self._ready.add(index)
        self._launch_ready(parameters, patiently=False)

    def _launch_ready(self, parameters: ParameterSet, patiently: bool) -> None:
        while self._may_launch and (position := len(self._sent)) < len(self._layout.buckets):
            members = self._layout.buckets[position]
            # Looks first at the gradient that usually comes last.
            if not all(map(self._ready.__contains__, reversed(members))):
                return
            if not patiently and self._is_busy(parameters):
                return
            assert parameters.reducer is not None
            for index in members:
                parameters.reducer.take(index)
            self._launch(parameters, position, contributes=True)

    # At its end

    def before_report(self, parameters: ParameterSet, contributes: bool) -> None:
        """For a backward that is certain to be a step."""
        if self._precedes_report(parameters):
            for position in range(len(self._sent), len(self._layout.buckets)):
                self._launch(parameters, position, contributes)
            self._settle(parameters)

    def after_verdict(
        self, parameters: ParameterSet, contributes: bool, arrived: Iterable[int] = ()
    ) -> dict[int, Tensor]:
        """Returns the averages of the parameters that some rank used, in real numbers."""
        reducer, layout = parameters.reducer, self._layout
        assert reducer is not None
        if gone := layout.follow(parameters, may_shrink=self._is_stateless):
            raise UnsupportedError(
                f"{gone} was removed, resized or converted, but the hook {self.name} has state, "
                "which freezes its buckets; wrap the model again"
            )
        used, late = set(reducer.dense_results()), set(reducer.late())
        layout.cover(parameters, used, arrived)
        for position, members in enumerate(layout.buckets):
            if position not in self._sent or not late.isdisjoint(members):
                self._launch(parameters, position, contributes)

        sent, self._sent, self._latest = self._sent, {}, None
        scale = parameters.torch_group.size() / reducer.divisor
        averages: dict[int, Tensor] = {}
        for position, (bucket, future) in sent.items():
            flat = self._result(parameters, bucket, future)
            pieces = bucket.split(flat if scale == 1 else flat * scale)
            averages.update(zip(layout.buckets[position], pieces, strict=True))
        return {index: averages[index] for index in used}

    def _precedes_report(self, parameters: ParameterSet) -> bool:
        """Equal on all ranks. A joined rank learns of a step only from its verdict."""
        assert parameters.reducer is not None
        if not self._is_stateless or parameters.reducer.has_changes or parameters.may_be_followed:
            return False
        self._layout.follow(parameters, may_shrink=True)
        return True

    def _launch(self, parameters: ParameterSet, position: int, contributes: bool) -> None:
        self._settle(parameters)
        members = [parameters.tracked[index] for index in self._layout.buckets[position]]
        is_last = position == len(self._layout.buckets) - 1
        with torch.no_grad(), private.outside_engine_context():
            bucket = Bucket(position, is_last, [tracked.parameter for tracked in members])
            for tracked, place in zip(members, bucket.gradients(), strict=True):
                gradient = tracked.parameter.grad
                if gradient is None or not contributes or tracked.owner() is not parameters:
                    place.zero_()
                else:
                    tensor_views.as_numbers(place, gradient).copy_(gradient.to_dense())
            future = self._function(self._state, bucket)
        if not private.is_future(future):
            raise TypeError(f"the hook {self.name} must return a Future, not {type(future)}")
        self._sent[position], self._latest = (bucket, future), future

    def _is_busy(self, parameters: ParameterSet) -> bool:
        """On the CPU, a future's callbacks can make further collectives at any time."""
        is_on_gpu = parameters.uses_nccl
        return not is_on_gpu and self._latest is not None and not self._latest.done()

    def _settle(self, parameters: ParameterSet) -> None:
        if self._latest is not None and self._is_busy(parameters):
            self._wait(parameters, self._latest)

    def _wait(self, parameters: ParameterSet, future: "torch.futures.Future[Any]") -> Any:
        assert parameters.session is not None
        with PendingCall(parameters.session, parameters.group, f"the hook {self.name}").waiting():
            return future.wait()

    def _result(
        self, parameters: ParameterSet, bucket: Bucket, future: "torch.futures.Future[Any]"
    ) -> Tensor:
        result = self._wait(parameters, future)
        if isinstance(result, list) and len(result) == 1:
            result = result[0]
        if not isinstance(result, Tensor) or result.numel() != bucket.length:
            found = f"{result.numel()} elements" if isinstance(result, Tensor) else type(result)
            raise TypeError(
                f"the future of the hook {self.name} must hold a tensor of {bucket.length} "
                f"elements for bucket {bucket.index()}, not {found}"
            )
        if result.is_cuda:  # It may have been allocated on another stream.
            result.record_stream(torch.cuda.current_stream(result.device))
        return result.detach().reshape(-1)
