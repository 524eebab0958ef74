"""One wrapped model: its present parameters and buffers, and its state between two steps."""

import functools
import itertools
import weakref
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp.bucket_views import BucketViews
from gradsync._ddp.buffers import BufferSync, StepCopies
from gradsync._ddp.comm_hook import CommHook
from gradsync._ddp.group_link import link_for
from gradsync._ddp.tracked_parameter import TrackedParameter
from gradsync._ddp.unsynced import UnsyncedCheck
from gradsync._errors import UnsupportedError
from gradsync._observe.local_updates import LocalUpdates
from gradsync._session import rank_session, rendezvous
from gradsync._watch import discovery
from gradsync._watch.batches import BatchDigests

NOTHING_TO_TRAIN = (
    "DistributedDataParallel is not needed when a module doesn't have any parameter that requires "
    "a gradient."
)
# A change in any of these attributes of a parameter makes the model be scanned again.
_TRAITS = "shape", "dtype", "grad_dtype", "device", "requires_grad", private.IMPLEMENTATION


@dataclass
class Options:
    """The wrapper's arguments and settings that a ParameterSet acts on."""

    ignored: set[str]
    bucket_bytes: int
    sync_buffers: bool
    wire_dtype: torch.dtype | None
    averages_bypass: bool


@dataclass(frozen=True)
class Averaging:
    """The fields of Averaging in model.proto. native/reducer_bindings.cc reads them by name."""

    hook: str
    in_place: bool
    wire_dtype: native.DType | None


class ParameterSet:
    """The model inside one wrapper. A script may add, remove, convert or freeze its parameters.

    Parameters are sorted by name, and an index is a position in that order. If several wrappers
    hold one parameter, the newest owns it and averages its gradient.
    """

    _serials = itertools.count()
    _live: ClassVar[MutableMapping[int, "ParameterSet"]] = weakref.WeakValueDictionary()
    # Each live set's serial number and revision when the parameters' owners were last assigned.
    _assigned: tuple[tuple[int, int], ...] = ()

    def __init__(
        self,
        module: nn.Module,
        group: dist.ProcessGroup,
        options: Options,
        views: BucketViews | None,
    ) -> None:
        self.module = module
        self.torch_group = group
        self.options = options
        self.session = rank_session.current()
        self.reducer: native.Reducer | None = None
        """None until `register`. A copy of a wrapper is registered only at its first step."""
        self.bucket_views = views
        self.comm_hook: CommHook | None = None
        self.name = frames.as_text(private.class_name(private.replicated_model(module)))
        self.ranks = tuple(sorted(rank_session.ranks_of(group) or ()))
        self.buffer_sync = BufferSync(group, self.name)
        self.local_updates = LocalUpdates()
        self.unsynced_check = UnsyncedCheck(self.name)
        self.batches = BatchDigests(self.name)

        self.syncing = True
        """False inside `no_sync`."""
        self.forwards_running = 0
        self.expects_step = False
        """The latest forward ran outside `no_sync`, and there has been no step since."""
        self.outputs_are_unmarked = False
        """The latest forward since the last step returned no tensor that could be marked."""
        self.may_postpone_arrivals = True
        """No backward has shown that the script's own hooks use gradients as they arrive."""
        self.join_depth = 0
        """How many contexts for uneven inputs the model is in."""
        self.has_told_join = False
        """PyTorch's `Join` has been told of the coming step."""

        self.in_backward = False
        self.refusal = ""
        """Why the model, as the script has changed it, cannot be trained. Empty if it can."""
        self.names: list[str] = []
        self.tracked: list[TrackedParameter] = []
        self.owned: list[TrackedParameter] = []
        """Those of `tracked` that no newer wrapper has taken."""
        self.other_owners: list[weakref.ref[ParameterSet]] = []
        self.revision = 0
        """Grows whenever the indices or the reducer may have changed."""
        self._scan()

    # The parameter sets of this process

    def activate(self) -> None:
        """Makes this set live, and the owner of its parameters in place of any older wrapper."""
        self._live[next(self._serials)] = self
        discovery.wrappers.add(self)
        self.refresh_all()

    @classmethod
    def live(cls) -> list["ParameterSet"]:
        """The sets whose wrappers still exist, oldest first."""
        return list(cls._live.values())

    @classmethod
    def refresh_all(cls) -> None:
        """Rescans each model that the script has changed, and assigns the parameters' owners."""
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
        """False once the process group that the model was wrapped in has been destroyed."""
        return self.session is None or self.session.is_open

    @property
    def steps(self) -> int:
        """The steps that the group has taken, including those that this rank only followed."""
        return 0 if self.reducer is None else self.reducer.steps

    @property
    def is_trainable(self) -> bool:
        return any(tracked.parameter.requires_grad for tracked in self.owned)

    @property
    def keeps_replicas_equal(self) -> bool:
        """False if a communication hook gives the members different gradients by design."""
        return self.comm_hook is None or self.comm_hook.keeps_replicas_equal(self.torch_group)

    @property
    def uses_nccl(self) -> bool:
        return self.placement[0] is native.Backend.NCCL

    @property
    def needs_order(self) -> bool:
        """Whether the buckets travel over the script's process group, in its `launch_order`."""
        return self.reducer is not None and self.is_open and self.reducer.needs_order

    @property
    def is_in_join(self) -> bool:
        """Whether any model of this group is in a context for uneven inputs."""
        return any(each.join_depth for each in self.live() if each.torch_group is self.torch_group)

    @property
    def _averaging(self) -> Averaging:
        wire_dtype = tensor_views.DTYPES.get(self.options.wire_dtype)
        return Averaging(
            self.comm_hook.name if self.comm_hook else "", self.bucket_views is not None, wire_dtype
        )

    def set_hook(self, hook: CommHook) -> None:
        """The hook is part of the declaration, so the next step checks that all ranks have it."""
        if self.bucket_views is not None:
            self.bucket_views.move_out(self)
        self.comm_hook, self.bucket_views = hook, None
        if self.reducer is not None:
            self.reducer.set_hook(hook.carrier)
        self._scan()

    # The model's parameters and buffers

    def parameter_ids(self) -> set[int]:
        """The `id` of every parameter of the model, including those that it is told to ignore."""
        return {*map(id, self._parameters), *map(id, self.module.parameters())}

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
        """Raises `refusal`, if set. Only a use of the model calls this, so an idle one is fine."""
        if self.refusal:
            raise UnsupportedError(self.refusal)

    def _scan(self) -> None:
        named = self._by_name(private.named_parameters(self.module))
        # A script may replace a parameter by a computed tensor for a while. The gradient still
        # flows to the original parameter, so that stays tracked.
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
        self.tracked = [TrackedParameter.of(parameter) for parameter in self._parameters]
        for tracked in self.tracked:
            tracked.install_hook()
        self._named_modules = list(self.module.named_modules(remove_duplicate=False))
        self._snapshots = [
            native.Snapshot([module for _, module in self._named_modules], private.MODULE_TABLES),
            native.Snapshot(self._parameters, _TRAITS),
        ]
        self.revision += 1

    def _by_name(self, aliases: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        """Sorts by name, and drops ignored tensors. A tied tensor keeps only its first name."""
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
        buffers = list(private.buffers(self._named_modules))
        return self._by_name(buffers) if buffers else []

    def _synced_buffers(self) -> list[tuple[str, Tensor]]:
        return self._buffers() if self.options.sync_buffers else []

    def borrow_buffers(self) -> tensor_views.Borrowed:
        """The real buffers, which a step overwrites when this rank skips or follows it."""
        return tensor_views.Borrowed(self._synced_buffers(), self.device)

    def copy_buffers(self) -> StepCopies | None:
        """Copies of the buffers for a step to overwrite, or None if no step would change them.

        A rank that has trained keeps its own buffers until its next forward, as under DDP.
        """
        buffers = self._synced_buffers() if self.torch_group.size() > 1 else []
        return self.buffer_sync.copy_for_step(buffers, self.device) if buffers else None

    @property
    def _shares_buffers(self) -> bool:
        return self.reducer is not None and self.is_open and self.torch_group.size() > 1

    def sync_buffers_for_forward(self) -> None:
        if not (self.buffer_sync.has_work and self._shares_buffers):
            return
        # A rank that is out of data inside join() takes part in steps, but not in forwards.
        communicates = torch.is_grad_enabled() and self.module.training and not self.is_in_join
        self.buffer_sync.before_forward(self._synced_buffers(), self.device, communicates)

    @property
    def owes_buffer_broadcast(self) -> bool:
        """Whether this rank has yet to join the broadcast that a training forward makes."""
        is_due = self.buffer_sync.owes_broadcast and self._shares_buffers and not self.is_in_join
        return is_due and bool(self._synced_buffers())

    def make_owed_buffer_broadcast(self) -> None:
        if self.owes_buffer_broadcast:
            self.buffer_sync.broadcast(self._synced_buffers(), self.device, overwrites=False)

    def note_local_update(self) -> None:
        """Records that gradients which no step has averaged were applied to the weights."""
        if self.local_updates.note_update() and self.reducer is not None:
            self.reducer.fingerprints.note_bypassed_update()

    # Operations of the group, which every member must make

    def register(self, planner: bytes = b"") -> native.Reducer:
        """Compares the members' models, and makes a new reducer.

        `planner` is from an earlier reducer's `save_planner`, and gives the new one its plans.
        """
        ranks = rank_session.ranks_of(self.torch_group)
        if ranks is None:
            raise UnsupportedError("process_group must be one that torch.distributed made")
        self.session = rendezvous.session_for(self.torch_group, ranks, self.device)
        group = self.session.group(self.torch_group, self.device)
        assert group is not None
        if self.device.type == "cuda":
            self.session.use_gpu(group, self.torch_group, self.device)
        self.session.note_threads()
        self.group, self.launch_order = group.client, group.launch_order
        self.reducer = native.Reducer.register(
            self.group,
            self.name,
            _declaration(zip(self.names, self._parameters, strict=True)),
            self.borrow_buffers().views,
            self.placement,
            self.options.bucket_bytes,
            self._averaging,
            functools.partial(link_for, self.torch_group),
            self.launch_order,
            functools.partial(_withhold, weakref.ref(self)),
            planner,
        )
        if self.comm_hook is not None:
            self.reducer.set_hook(self.comm_hook.carrier)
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


def _withhold(weak: "weakref.ref[ParameterSet]", indices: list[int]) -> None:
    """See Reducer::Withhold, in client/reduce/reducer.h."""
    if (parameter_set := weak()) is not None and parameter_set.bucket_views is not None:
        parameter_set.bucket_views.copy_out([parameter_set.tracked[index] for index in indices])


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
