"""Gives each rank the first rank's buffers when DDP would: as its next forward begins.

The first training forward after a step broadcasts the buffers, so whatever the script has done to
them since the step counts. Any other forward must not communicate, because one rank may be
evaluating alone. Such a forward takes the first rank's values as the last step delivered them,
except for buffers that the script has changed since.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._compat import c10d_calls, strided, tensor_views
from gradsync._compat import torch_private as private

Named = Sequence[tuple[str, Tensor]]

_ALIGNMENT = 16
_ADVICE = (
    "The first training forward after a step broadcasts buffers, as under DDP, so every rank must "
    "run it. If ranks have different numbers of batches, use the model's join(). To evaluate on "
    "one rank alone, use eval() or torch.no_grad()."
)


class _Copies:
    """A copy of each buffer, all in one tensor of bytes so that one broadcast moves them."""

    def __init__(self, buffers: Named, device: torch.device) -> None:
        self._layout = _layout_of(buffers, device)
        self.spans: dict[str, slice] = {}
        end = 0
        for name, buffer in buffers:
            tensor_views.check_supported(name, buffer)
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            self.spans[name] = slice(start, end := start + buffer.nbytes)
        with torch.inference_mode(False):  # The copies outlast the forward that makes them.
            self.bytes = torch.empty(end, dtype=torch.uint8, device=device)
            self.tensors = {
                name: self.bytes[self.spans[name]].view(buffer.dtype).view(buffer.shape)
                for name, buffer in buffers
            }
        # Positions in `buffers` by dtype. On a GPU, one kernel copies all tensors of one dtype.
        self._by_dtype: dict[torch.dtype, list[int]] = {}
        for position, (_, buffer) in enumerate(buffers):
            self._by_dtype.setdefault(buffer.dtype, []).append(position)

    def fits(self, buffers: Named, device: torch.device) -> bool:
        return self._layout == _layout_of(buffers, device)

    def read(self, buffers: Named) -> "_Copies":
        with torch.no_grad():
            self._copy(list(self.tensors.values()), [buffer for _, buffer in buffers])
        return self

    def write(self, buffers: Named) -> None:
        """Overwrites the buffers, but not their version counters, which a backward may check."""
        copies, targets = list(self.tensors.values()), [buffer.data for _, buffer in buffers]
        with torch.inference_mode():
            if all(target.is_contiguous() for target in targets):
                self._copy(targets, copies)
            else:
                for copy, target in zip(copies, targets, strict=True):
                    strided.store(copy, target)

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for positions in self._by_dtype.values():
            private.copy_each([targets[i] for i in positions], [sources[i] for i in positions])


def _layout_of(buffers: Named, device: torch.device) -> object:
    return device, [(name, type(b), b.layout, b.device, b.dtype, b.shape) for name, b in buffers]


class StepCopies:
    """Copies of the buffers at the end of a step, which the step overwrites with the root's."""

    def __init__(self, buffers: Named, device: torch.device) -> None:
        self._roots = _Copies(buffers, device)
        self._own_bytes = torch.empty_like(self._roots.bytes)
        self.views = [tensor_views.view(name, copy) for name, copy in self._roots.tensors.items()]

    def fits(self, buffers: Named, device: torch.device) -> bool:
        return self._roots.fits(buffers, device)

    def read(self, buffers: Named) -> "StepCopies":
        self._own_bytes.copy_(self._roots.read(buffers).bytes)
        return self

    def apply(self, buffers: Named) -> None:
        """Gives the root's values to each buffer that has not changed since the step.

        The comparison is made with tensor operations, so that the host does not wait for a GPU.
        """
        roots = self._roots
        alike = [
            (name, buffer)
            for name, buffer in buffers
            if (copy := roots.tensors.get(name)) is not None
            and (copy.dtype, copy.shape) == (buffer.dtype, buffer.shape)
        ]
        now = _Copies(alike, roots.bytes.device).read(alike)
        for name, span in now.spans.items():
            current, then = now.bytes[span], roots.spans[name]
            is_changed = (current != self._own_bytes[then]).any()
            current.copy_(torch.where(is_changed, current, roots.bytes[then]))
        now.write(alike)


class BufferSync:
    """The state of one model's buffers between two steps."""

    def __init__(self, group: dist.ProcessGroup, model_name: str) -> None:
        self._group, self._model_name = group, model_name
        self.owes_broadcast = True
        """All ranks broadcast once between steps, whether or not they run a training forward."""
        self.is_first_forward = True
        """No forward has run since the last step."""
        self._from_step: StepCopies | None = None
        # These are kept from step to step, so that a steady step allocates nothing.
        self._for_steps: StepCopies | None = None
        self._for_broadcasts: _Copies | None = None

    def copy_for_step(self, buffers: Named, device: torch.device) -> StepCopies:
        if self._for_steps is None or not self._for_steps.fits(buffers, device):
            self._for_steps = StepCopies(buffers, device)
        return self._for_steps.read(buffers)

    @property
    def has_work(self) -> bool:
        return self.owes_broadcast or self.is_first_forward

    def reset(self, from_step: StepCopies | None = None) -> None:
        """Call when a step has ended. Without `from_step`, the buffers hold the root's values."""
        self.owes_broadcast = self.is_first_forward = True
        self._from_step = from_step

    def before_forward(self, buffers: Named, device: torch.device, communicates: bool) -> None:
        from_step, self._from_step = self._from_step, None
        is_first, self.is_first_forward = self.is_first_forward, False
        if communicates and self.owes_broadcast:
            self.broadcast(buffers, device, overwrites=is_first)
        elif from_step is not None:
            from_step.apply(buffers)

    def broadcast(self, buffers: Named, device: torch.device, overwrites: bool) -> None:
        """A collective. Without `overwrites`, this rank takes part but keeps its own values."""
        self.owes_broadcast = False
        if not buffers:
            return
        if self._for_broadcasts is None or not self._for_broadcasts.fits(buffers, device):
            self._for_broadcasts = _Copies(buffers, device)
        copies, is_root = self._for_broadcasts, self._group.rank() == 0
        if is_root:
            copies.read(buffers)
        purpose = f'the broadcast of buffers that begins a forward of "{self._model_name}"'
        with c10d_calls.made_for(purpose, _ADVICE):
            dist.broadcast(copies.bytes, group=self._group, group_src=0)
        if overwrites and not is_root:
            copies.write(buffers)
