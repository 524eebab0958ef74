"""One wrapped model: its parameters as they are now, and which of them it owns."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp.buffers import BufferSync, StepCopies
from gradsync._errors import UnsupportedError
from gradsync._observe.local_updates import LocalUpdates
from gradsync._session import rank_session, rendezvous

if TYPE_CHECKING:
    from gradsync._ddp.bucket_views import BucketViews
    from gradsync._ddp.comm_hook import Hook

NOTHING_TO_TRAIN = (
    "DistributedDataParallel is not needed when a module doesn't have any parameter that requires "
    "a gradient."
)
_TRAITS = "shape", "dtype", "grad_dtype", "device", "requires_grad", private.IMPLEMENTATION


class Tracked:
    """A parameter, however many wrappers hold it. It belongs to the newest."""

    on_gradient: Callable[[Callable[[], "Tracked | None"], object], None]
    _by_id: ClassVar[MutableMapping[int, "Tracked"]] = weakref.WeakValueDictionary()

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.used = False
        """It got a gradient since its last step."""
        self.owner: Callable[[], ParameterSet | None] = lambda: None
        self.index = 0
        """Its position in its owner."""
        # The parameter must not keep a dropped wrapper at work.
        self.tap = native.GradientHook(functools.partial(Tracked.on_gradient, weakref.ref(self)))
        self._hook: RemovableHandle | None = None

    @classmethod
    def of(cls, parameter: Tensor) -> "Tracked":
        return cls._by_id.get(id(parameter)) or cls._by_id.setdefault(id(parameter), cls(parameter))

    def hook(self) -> None:
        self._unhook()
        if not self.parameter.requires_grad:
            return
        self._hook = private.hook_first(self.parameter, self.tap)

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def __del__(self) -> None:
        self._unhook()


@dataclass
class Options:
    ignored: set[str]
    bucket_bytes: int
    sync_buffers: bool
    wire_dtype: torch.dtype | None
    averages_bypass: bool


@dataclass(frozen=True)
class Averaging:
    """As in the protocol's message of this name."""

    hook: str
    in_place: bool
    wire_dtype: native.DType | None


class ParameterSet:
    _serials = itertools.count()
    _live: ClassVar[MutableMapping[int, "ParameterSet"]] = weakref.WeakValueDictionary()
    _assigned: tuple[tuple[int, int], ...] = ()

    def __init__(
        self,
        module: nn.Module,
        group: dist.ProcessGroup,
        options: Options,
        views: "BucketViews | None",
    ) -> None:
        self.module = module
        self.torch_group = group
        self.options = options
        self.session = rank_session.current()
        self.reducer: native.Reducer | None = None
        """None until `register`."""
        self.views = views
        self.hook: Hook | None = None
        self.buffer_sync = BufferSync(group, frames.as_text(type(module).__name__))
        self.local_updates = LocalUpdates()

        self.syncing = True
        """False inside `no_sync`."""
        self.forwards_running = 0
        self.armed = False
        """The latest forward wants a step, and there has been none since."""
        self.outputs_are_opaque = False
        """The latest forward since the last step returned no tensor that we could mark."""
        self.shares_backward = False
        """One of its backwards has also run other work whose order matters."""
        self.arrives_plainly = True
        """No backward has given a sign that the script's own code takes gradients as they come."""
        self.joins = 0
        """How many contexts for uneven inputs it is in."""
        self.has_told_join = False
        """PyTorch's `Join` has been told of the coming step."""

        self.in_backward = False
        self.refusal = ""
        self.names: list[str] = []
        self.tracked: list[Tracked] = []
        self.owned: list[Tracked] = []
        self.other_owners: list[weakref.ref[ParameterSet]] = []
        self.revision = 0
        self._scan()

    # Which sets there are

    def activate(self) -> None:
        """Takes the parameters from any older wrapper."""
        self._live[next(self._serials)] = self
        self.refresh_all()

    @classmethod
    def live(cls) -> list["ParameterSet"]:
        """Oldest first."""
        return list(cls._live.values())

    @classmethod
    def refresh_all(cls) -> None:
        """Notices what the script has done to its models, and to its wrappers."""
        live = list(cls._live.items())
        for _, each in live:
            each._refresh()
        state = tuple((serial, each.revision) for serial, each in live)
        if state == cls._assigned:
            return
        cls._assigned = state
        for _, each in live:
            for index, tracked in enumerate(each.tracked):
                tracked.owner, tracked.index = weakref.ref(each), index
        for _, each in live:
            each.owned = [tracked for tracked in each.tracked if tracked.owner() is each]
            owners = dict.fromkeys(tracked.owner() for tracked in each.tracked)
            each.other_owners = [weakref.ref(o) for o in owners if o is not None and o is not each]

    def owners(self) -> list["ParameterSet"]:
        """This set, and the newer ones that have taken parameters from it."""
        return [self, *(owner for weak in self.other_owners if (owner := weak()) is not None)]

    @property
    def is_open(self) -> bool:
        return self.session is None or self.session.is_open

    @property
    def is_trainable(self) -> bool:
        return any(tracked.parameter.requires_grad for tracked in self.owned)

    @property
    def uses_nccl(self) -> bool:
        return self.placement[0] is native.Backend.NCCL

    @property
    def keeps_order(self) -> bool:
        """Whether all ranks must launch its buckets in one order with other communication."""
        return self.uses_nccl or self.hook is not None

    @property
    def may_be_followed(self) -> bool:
        return any(each.joins for each in self.live() if each.torch_group is self.torch_group)

    @property
    def _averaging(self) -> Averaging:
        wire_dtype = tensor_views.DTYPES.get(self.options.wire_dtype)
        return Averaging(self.hook.name if self.hook else "", self.views is not None, wire_dtype)

    def set_hook(self, hook: "Hook") -> None:
        """A change like any other, on which the next step has the members agree."""
        if self.views is not None:
            self.views.move_out(self)
        self.hook, self.views = hook, None
        self._scan()

    # Its parameters and buffers

    def _has_changed(self) -> bool:
        return not all(snapshot.is_current() for snapshot in self._snapshots)

    def _refresh(self) -> None:
        self.refusal = ""
        try:
            if self.is_open and self._has_changed():
                self._scan()
        except UnsupportedError as error:
            self.refusal = str(error)

    def require_supported(self) -> None:
        """What the script has made of a model matters only once it uses that model again."""
        if self.refusal:
            raise UnsupportedError(self.refusal)

    def _scan(self) -> None:
        named = self._by_name(self.module.named_parameters(remove_duplicate=False))
        # A script may put a computed tensor in a parameter's place for a while.
        before = dict(zip(self.names, self.tracked, strict=True))
        named = [
            (name, tensor if tensor.is_leaf else before[name].parameter)
            for name, tensor in named
            if tensor.is_leaf or name in before
        ]
        for name, parameter in named:
            tensor_views.check_supported(f"parameter {name}", parameter)
        if named or not self.names:  # A model that has lost all its parameters just never steps.
            self.device: torch.device = _only_device(named)
        self.placement = tensor_views.placement(self.device, self.torch_group)
        if self.reducer is not None and named:
            self.reducer.declare_parameters(_declaration(named), self.placement, self._averaging)

        self.names = [name for name, _ in named]
        self._parameters = [parameter for _, parameter in named]
        self.tracked = [Tracked.of(parameter) for parameter in self._parameters]
        for tracked in self.tracked:
            tracked.hook()
        self._named_modules = list(self.module.named_modules(remove_duplicate=False))
        self._snapshots = [
            native.Snapshot([module for _, module in self._named_modules], private.MODULE_TABLES),
            native.Snapshot(self._parameters, _TRAITS),
        ]
        self.revision += 1

    def _by_name(self, aliases: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        """Sorted. A tied tensor goes by its first name in that order, which all ranks share."""
        ignored = self.options.ignored
        aliases = sorted(aliases, key=lambda alias: alias[0])
        # DDP's reducer knows a top-level parameter as ".name".
        dropped = {id(t) for name, t in aliases if name in ignored or f".{name}" in ignored}
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in aliases:
            if id(tensor) not in dropped:
                first.setdefault(id(tensor), (name, tensor))
        return list(first.values())

    def _buffers(self) -> list[tuple[str, Tensor]]:
        return self._by_name(private.buffers(self._named_modules))

    def _synced_buffers(self) -> list[tuple[str, Tensor]]:
        return self._buffers() if self.options.sync_buffers else []

    def borrow_buffers(self) -> tensor_views.Borrowed:
        """For a step that overwrites the buffers at once, because this rank did not train in it."""
        return tensor_views.Borrowed(self._synced_buffers(), self.device)

    def copy_buffers(self) -> StepCopies | None:
        """For a step that must leave the buffers alone. None if it would not change them anyway."""
        buffers = self._synced_buffers()
        return StepCopies(buffers, self.device) if buffers and self.torch_group.size() > 1 else None

    @property
    def _shares_buffers(self) -> bool:
        return self.reducer is not None and self.is_open and self.torch_group.size() > 1

    def sync_buffers_for_forward(self) -> None:
        if not (self.buffer_sync.has_work and self._shares_buffers):
            return
        # A rank that is out of data inside join() takes part in steps, but not in forwards.
        communicates = torch.is_grad_enabled() and self.module.training and not self.may_be_followed
        self.buffer_sync.before_forward(self._synced_buffers(), self.device, communicates)

    def settle_buffer_broadcast(self) -> None:
        """Before a step: takes part in the broadcast of other ranks' training forward."""
        if self.buffer_sync.owes_broadcast and self._shares_buffers and not self.may_be_followed:
            self.buffer_sync.broadcast(self._synced_buffers(), self.device, overwrites=False)

    def note_local_update(self) -> None:
        if self.local_updates.note_update() and self.reducer is not None:
            self.reducer.note_bypassed_update()

    # Operations of the group

    def register(self) -> native.Reducer:
        ranks = rank_session.ranks_of(self.torch_group)
        if ranks is None:
            raise UnsupportedError("process_group must be one that torch.distributed made")
        self.session = rendezvous.session_for(self.torch_group, ranks, self.device)
        group = self.session.group(self.torch_group, self.device)
        assert group is not None
        if self.device.type == "cuda":
            self.session.use_gpu(group, self.torch_group, self.device)
        self.session.note_threads()
        self.group = group.link
        self.reducer = native.Reducer.register(
            self.group,
            type(self.module).__name__,
            _declaration(zip(self.names, self._parameters, strict=True)),
            self.borrow_buffers().views,
            self.placement,
            self.options.bucket_bytes,
            self._averaging,
        )
        self.revision += 1
        return self.reducer

    def share_state(self, root: int, with_buffers: bool) -> None:
        """Gives every member the root's parameters."""
        assert self.reducer is not None
        self.require_supported()
        state = dict(zip(self.names, self._parameters, strict=True))
        if with_buffers:
            state.update(self._buffers())
        borrowed = tensor_views.Borrowed(sorted(state.items()), self.device)
        stream = tensor_views.current_stream(self.device)
        self.reducer.broadcast(borrowed.views, self.placement, root, stream)
        borrowed.give_back()
        self.buffer_sync.reset()


def _declaration(named: Iterable[tuple[str, Tensor]]) -> list[tensor_views.View]:
    return [tensor_views.view(name, p, tensor_views.gradient_dtype(p)) for name, p in named]


def _only_device(named: list[tuple[str, Tensor]]) -> torch.device:
    examples = {parameter.device: name for name, parameter in named}
    if not examples:
        raise UnsupportedError(NOTHING_TO_TRAIN)
    if len(examples) > 1:
        where = ", ".join(f"{name} on {device}" for device, name in examples.items())
        raise UnsupportedError(f"a module on several devices is not supported: {where}")
    return next(iter(examples))
