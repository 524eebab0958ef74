"""Turns a state into a tree that JSON can hold and a flat dict of tensors, and back.

None, booleans, numbers, strings and lists stand for themselves. Any other value becomes a dict
whose "type" says what it was. Decoding imports and calls nothing that the data names, except that
it looks up a member of an enum.
"""

import dataclasses
import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import PosixPath
from typing import Any

import torch
from torch import Tensor

from gradsync._compat import torch_private as private
from gradsync._compat.torch_private.sharding import local_part
from gradsync._recover.storage.parts import in_memory_order

_PLAIN = type(None), bool, int, float, str
_COLLECTIONS: dict[str, Any] = {c.__name__: c for c in (tuple, set, frozenset, torch.Size)}
_DICTS: dict[str, Any] = {c.__name__: c for c in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, Any] = {c.__name__: c for c in (int, float, list, dict, set, Counter)}
_TEXTS: dict[str, Any] = {c.__name__: c for c in (complex, PosixPath, torch.device)}


class UnsavableError(Exception):
    """A state holds a value that could be stored only as code."""


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


class Encoder:
    """`meshes` are those of the registered DTensors. A DTensor names its mesh by its index."""

    def __init__(self, meshes: Sequence[object]) -> None:
        self.tensors: dict[str, Tensor] = {}
        """By their paths in the state, such as "model/head.weight". Most are views, not copies."""
        self._meshes = meshes
        self._keys: dict[object, tuple[str, Tensor]] = {}

    def key_of(self, tensor: Tensor) -> str | None:
        """The key under which a dense tensor, or its local shard, has been encoded."""
        return self._keys.get(_identity_of(local_part(tensor)), (None,))[0]

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list:
            return self._each(value, path)
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if kind in _DICTS.values():
            return self._dict(value, path)
        if kind in _COLLECTIONS.values():
            return {"type": kind.__name__, "items": self._each(value, path)}
        if kind is deque:
            return {"type": "deque", "items": self._each(value, path), "maxlen": value.maxlen}
        if kind in _TEXTS.values() or kind is torch.dtype:
            return {"type": kind.__name__, "text": str(value)}
        if kind is bytes:
            return {"type": "bytes", "key": self._bytes(value, path)}
        if (
            kind.__module__ == "numpy"
            and hasattr(value, "tobytes")
            and value.dtype.kind not in "OV"
        ):
            shape = list(value.shape) if kind.__name__ == "ndarray" else None
            key = self._bytes(value.tobytes(), path)
            return {"type": "numpy", "dtype": value.dtype.str, "shape": shape, "key": key}
        return self._instance(value, path)

    def _each(self, values: Any, path: str) -> list[Any]:
        return [
            each if type(each) in _PLAIN else self.encode(each, f"{path}/{index}")
            for index, each in enumerate(values)
        ]

    def _dict(self, value: Any, path: str) -> Any:
        items = [[self.encode(k, path), self.encode(v, f"{path}/{k}")] for k, v in value.items()]
        tree = {"type": type(value).__name__, "items": items}
        if isinstance(value, defaultdict):
            tree["factory"] = getattr(value.default_factory, "__name__", "")
        if hasattr(value, "_metadata"):  # A module's state_dict has its layers' versions there.
            tree["metadata"] = self.encode(value._metadata, path)
        return tree

    def _instance(self, value: Any, path: str) -> Any:
        kind = type(value)
        name = [kind.__module__, kind.__qualname__]
        if _class_named(name) is kind:
            if isinstance(value, enum.Enum):
                return {"type": "enum", "class": name, "value": self.encode(value.value, path)}
            if isinstance(value, tuple) and hasattr(value, "_fields"):
                return {"type": "namedtuple", "class": name, "items": self._each(value, path)}
            if dataclasses.is_dataclass(value):
                fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
                return {"type": "dataclass", "class": name, "fields": self.encode(fields, path)}
        raise UnsavableError(f"{path} is a {kind.__qualname__}, which is neither a tensor nor data")

    def _tensor(self, value: Any, path: str) -> Any:
        if is_dtensor(value):
            return {
                "type": "dtensor",
                "local": self._tensor(local_part(value), path),
                "mesh": self._mesh_index(value, path),
                "placements": [_describe_placement(each, path) for each in value.placements],
                "shape": list(value.shape),
                "stride": list(value.stride()),
            }
        if value.is_sparse:
            rows = self._each([*private.stored_rows(value), value.shape], path)
            return {"type": "sparse", "rows": rows, "is_coalesced": value.is_coalesced()}
        is_usual = private.is_plain(value) and value.layout is torch.strided
        if not is_usual or value.is_nested or value.is_quantized or value.is_meta:
            raise UnsavableError(f"{path} is a kind of tensor that gradsync cannot copy")
        if value.numel() and not value.untyped_storage().nbytes():
            raise UnsavableError(f"the memory of {path} has been freed")
        return {"type": "tensor", "key": self._add(value, path), "device": value.device.type}

    def _mesh_index(self, value: Any, path: str) -> int:
        if value.device_mesh not in self._meshes:
            raise UnsavableError(f"{path} is on a device mesh that no registered module uses")
        return self._meshes.index(value.device_mesh)

    def _bytes(self, data: bytes, path: str) -> str:
        empty = torch.empty(0, dtype=torch.uint8, device="cpu")
        return self._add(
            torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else empty, path
        )

    def _add(self, tensor: Tensor, key: str) -> str:
        """Tied tensors share a key."""
        if (identity := _identity_of(tensor)) in self._keys:
            return self._keys[identity][0]
        while key in self.tensors:
            key += "'"
        dense = tensor.detach().resolve_conj().resolve_neg()
        self.tensors[key] = dense if in_memory_order(dense).is_contiguous() else dense.contiguous()
        self._keys[identity] = key, tensor  # The tensor is kept so that its address stays its own.
        return key


def _identity_of(t: Tensor) -> object:
    return t.data_ptr(), t.device, t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()


def _describe_placement(placement: Any, path: str) -> list[Any]:
    name = type(placement).__name__
    if name not in ("Replicate", "Shard", "_StridedShard", "Partial"):
        raise UnsavableError(f"{path} has the placement {placement}, which gradsync cannot restore")
    fields = [f for f in ("dim", "split_factor", "reduce_op") if hasattr(placement, f)]
    return [name, {field: getattr(placement, field) for field in fields}]


def _class_named(name: Sequence[str]) -> Any:
    """Looks only among the modules that the script has imported."""
    module, qualified = name
    look_up = lambda owner, each: getattr(owner, "__dict__", {}).get(each)  # noqa: E731
    return reduce(look_up, qualified.split("."), sys.modules.get(module))


class Decoder:
    """Every tensor that it returns is a new one, unless `borrows`."""

    def __init__(
        self, tensors: Mapping[str, Tensor], meshes: Sequence[Any], borrows: bool = False
    ) -> None:
        self._tensors, self._meshes, self._borrows = tensors, meshes, borrows

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self.decode(each) for each in tree]
        if not isinstance(tree, dict):
            return tree
        kind = tree["type"]
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self.decode(tree["items"]))
        if kind in _TEXTS:
            return _TEXTS[kind](tree["text"])
        if kind in _DICTS:
            return self._dict(tree)
        return getattr(self, f"_decode_{kind}")(tree)

    def _dict(self, tree: Any) -> Any:
        value = _DICTS[tree["type"]]()
        for key, item in self.decode(tree["items"]):
            value[key] = item
        if "factory" in tree:
            value.default_factory = _FACTORIES.get(tree["factory"])
        if "metadata" in tree:
            value._metadata = self.decode(tree["metadata"])
        return value

    def _decode_tensor(self, tree: Any) -> Tensor:
        stored = self._tensors[tree["key"]]
        return stored if self._borrows else stored.to(tree["device"], copy=True)

    def _decode_sparse(self, tree: Any) -> Tensor:
        indices, values, shape = Decoder(self._tensors, self._meshes).decode(tree["rows"])
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=tree["is_coalesced"], check_invariants=True
        )

    def _decode_dtensor(self, tree: Any) -> Tensor:
        from torch.distributed.tensor import DTensor, placement_types

        kinds = {k: vars(placement_types)[k] for k in ("Replicate", "Shard", "Partial")}
        kinds["_StridedShard"] = vars(placement_types).get("_StridedShard")
        placements = [kinds[name](**fields) for name, fields in tree["placements"]]
        return DTensor.from_local(
            self.decode(tree["local"]),
            self._meshes[tree["mesh"]],
            placements,
            shape=torch.Size(tree["shape"]),
            stride=tuple(tree["stride"]),
        )

    def _decode_deque(self, tree: Any) -> deque[Any]:
        return deque(self.decode(tree["items"]), tree["maxlen"])

    def _decode_dtype(self, tree: Any) -> torch.dtype:
        dtypes = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
        return dtypes[tree["text"]]

    def _decode_bytes(self, tree: Any) -> bytes:
        stored = self._tensors[tree["key"]]
        data = bytearray(len(stored))
        if data:
            torch.frombuffer(data, dtype=torch.uint8).copy_(stored)
        return bytes(data)

    def _decode_numpy(self, tree: Any) -> Any:
        import numpy

        flat = numpy.frombuffer(self._decode_bytes(tree), tree["dtype"]).copy()
        return flat[0] if tree["shape"] is None else flat.reshape(tree["shape"])

    def _decode_enum(self, tree: Any) -> Any:
        return _subclass(tree, enum.Enum)(self.decode(tree["value"]))

    def _decode_namedtuple(self, tree: Any) -> Any:
        return tuple.__new__(_subclass(tree, tuple), self.decode(tree["items"]))

    def _decode_dataclass(self, tree: Any) -> Any:
        value = object.__new__(kind := _subclass(tree, object))
        saved = self.decode(tree["fields"])
        for field in dataclasses.fields(kind):
            object.__setattr__(value, field.name, saved[field.name])
        return value


def _subclass(tree: Any, base: type) -> Any:
    kind = _class_named(tree["class"])
    is_fit = isinstance(kind, type) and issubclass(kind, base)
    if not is_fit or (base is object and not dataclasses.is_dataclass(kind)):
        raise ValueError(f"this script has no {tree['type']} named {'.'.join(tree['class'])}")
    return kind
