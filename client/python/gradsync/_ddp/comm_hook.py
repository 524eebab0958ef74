"""Calls a script's communication hook (`register_comm_hook`), and collects its results.

HookCarrier, in client/reduce/hook_carrier.h, decides which buckets there are and when each is
launched. This module is PyTorch's side of that: tensors and futures.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp.grad_bucket import GradBucket
from gradsync._ddp.tracked_parameter import TrackedParameter
from gradsync._errors import UnsupportedError
from gradsync._observe.waiting import PendingCall
from gradsync._session.rank_session import Session

_PYTORCH_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."
_AVERAGING = {f"{_PYTORCH_HOOKS}{name}" for name in ("default_hooks", "powerSGD_hook")}
_STEPPING = {f"{_PYTORCH_HOOKS}{name}" for name in ("ddp_zero_hook", "optimizer_overlap_hooks")}


class HookedModel(Protocol):
    """What a hook needs of its ParameterSet."""

    module: nn.Module
    tracked: list[TrackedParameter]
    session: Session | None
    group: native.Group
    torch_group: dist.ProcessGroup

    @property
    def uses_nccl(self) -> bool: ...
    @property
    def is_in_join(self) -> bool: ...


class CommHook:
    """`limits` and `by_definition` are those of HookSizing, in client/reduce/hook_plan.h."""

    def __init__(
        self,
        model: HookedModel,
        state: object,
        function: Callable[..., Any],
        limits: Sequence[int],
        by_definition: bool,
    ) -> None:
        if not callable(function):
            raise TypeError("Communication hook must be callable.")
        self.name = frames.as_text(getattr(function, "__qualname__", type(function).__name__))
        self._defined_in = getattr(function, "__module__", "")
        if self._defined_in in _STEPPING:
            raise UnsupportedError(
                f"the hook {self.name} steps an optimizer inside backward, which is not supported"
            )
        self._weak_model = weakref.ref(model)
        self._state, self._function = state, function
        self.is_stateless = state is None or isinstance(state, dist.ProcessGroup)
        uses_own_group = self.is_stateless and self._group is model.torch_group
        self.carrier = native.HookCarrier.create(
            self, limits, by_definition, self.is_stateless, uses_own_group
        )
        self.arrived: Sequence[int] = ()
        """The parameters in the order in which this step's backward produced their gradients."""
        # By the bucket's position: its parameters' indices, the bucket, and the hook's future.
        self._calls: dict[int, tuple[list[int], GradBucket, torch.futures.Future[Any]]] = {}
        self._latest: torch.futures.Future[Any] | None = None
        self._averages: dict[int, Tensor] | None = None

    @property
    def _group(self) -> object:
        """The group that PyTorch's own hooks would use with this state."""
        return getattr(self._state, "process_group", self._state) or dist.group.WORLD

    def keeps_replicas_equal(self, group: dist.ProcessGroup) -> bool:
        """True only for PyTorch's own averaging hooks. Others may let replicas part on purpose."""
        return (
            self._defined_in in _AVERAGING and "wrapper" not in self.name and self._group is group
        )

    def take_averages(self) -> dict[int, Tensor] | None:
        """The last step's average for each used parameter, by index, or None if the hook failed.

        A complex parameter's average has a last dimension of two.
        """
        averages, self._averages, self.arrived = self._averages, None, ()
        return averages

    # native/hook_bindings.cc calls the next six methods by name. The class CommHook in
    # client/reduce/hook_carrier.h gives their contracts.

    @private.never_compiled_when_called_natively
    def call(self, position: int, is_last: bool, indices: list[int], is_zeros: bool) -> None:
        model = self._model
        in_bucket = [model.tracked[index] for index in indices]
        # A backward that the hook runs is no part of the script's.
        with torch.no_grad(), private.outside_engine_context():
            bucket = GradBucket(position, is_last, [tracked.parameter for tracked in in_bucket])
            for tracked, destination in zip(in_bucket, bucket.gradients(), strict=True):
                gradient = tracked.parameter.grad
                if gradient is None or is_zeros or tracked.owner() is not model:
                    destination.zero_()
                else:
                    tensor_views.as_numbers(destination, gradient).copy_(gradient.to_dense())
            future = self._function(self._state, bucket)
        if not private.is_future(future):
            raise TypeError(f"the hook {self.name} must return a Future, not {type(future)}")
        self._calls[position], self._latest = (indices, bucket, future), future

    @private.never_compiled_when_called_natively
    def is_busy(self) -> bool:
        # Over NCCL a future's callbacks run as soon as its work is queued. On the CPU they run when
        # the work completes, and may start further collectives then.
        return not self._model.uses_nccl and self._latest is not None and not self._latest.done()

    @private.never_compiled_when_called_natively
    def await_idle(self) -> None:
        if self._latest is not None and self.is_busy():
            self._wait(self._latest)

    def collect(self, bucket_count: int, used: list[int], scale: float) -> None:
        calls, self._calls, self._latest = self._calls, {}, None
        averages: dict[int, Tensor] = {}
        for position in range(bucket_count):
            indices, bucket, future = calls[position]
            flat = self._result(bucket, future)
            pieces = bucket.split(flat if scale == 1 else flat * scale)
            averages.update(zip(indices, pieces, strict=True))
        self._averages = {index: averages[index] for index in used}

    def orders(self) -> tuple[Sequence[int], list[int], list[int]]:
        values = [tracked.parameter for tracked in self._model.tracked]
        index_of = {id(value): index for index, value in enumerate(values)}
        defined = [index_of[id(p)] for p in self._model.module.parameters() if id(p) in index_of]
        dense = [index for index in defined if _gets_dense_gradient(values[index])]
        return self.arrived, defined, dense

    @private.never_compiled_when_called_natively
    def is_in_join(self) -> bool:
        return self._model.is_in_join

    @property
    def _model(self) -> HookedModel:
        model = self._weak_model()
        assert model is not None
        return model

    def _wait(self, future: "torch.futures.Future[Any]") -> Any:
        model = self._model
        assert model.session is not None
        with PendingCall(model.session, model.group, f"the hook {self.name}").waiting():
            return future.wait()

    def _result(self, bucket: GradBucket, future: "torch.futures.Future[Any]") -> Tensor:
        result = self._wait(future)
        if isinstance(result, list) and len(result) == 1:
            result = result[0]
        if not isinstance(result, Tensor) or result.numel() != bucket.length:
            found = f"{result.numel()} elements" if isinstance(result, Tensor) else type(result)
            raise TypeError(
                f"the future of the hook {self.name} must hold a tensor of {bucket.length} "
                f"elements for bucket {bucket.index()}, not {found}"
            )
        if result.is_cuda:
            # The hook may have allocated the result on another stream. This keeps PyTorch from
            # reusing its memory before the current stream has read it.
            result.record_stream(torch.cuda.current_stream(result.device))
        return result.detach().reshape(-1)


def _gets_dense_gradient(parameter: Tensor) -> bool:
    return parameter.requires_grad and (parameter.grad is None or not parameter.grad.is_sparse)
