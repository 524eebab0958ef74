"""Hashes of tensors' bytes, by which ranks see which tensors they have alike."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._recover.storage.parts import bytes_of

_CHUNK_WORDS = 2**21
_MAX_DEPTH = 8


def _weights(device: torch.device) -> Tensor:
    """The same on every rank. They come from a generator of their own, not from the script's."""
    generator = torch.Generator(device).manual_seed(0)
    limit = 2**63 - 1
    return torch.randint(-limit, limit, [_CHUNK_WORDS], generator=generator, device=device)


def hash_on_device(tensors: Sequence[Tensor]) -> list[str]:
    """Hashes dense tensors of one device with tensor operations, and waits for that device once.

    Each chunk's 32-bit words are summed under random 64-bit weights. Two different chunks have the
    same sum with a probability of at most one in 2**32.
    """
    weights, sums, counts = _weights(tensors[0].device), [], []
    for tensor in tensors:
        words = bytes_of(tensor)
        if len(words) % 4 or words.storage_offset() % 4:
            words = torch.cat([words, words.new_zeros(-len(words) % 4)])
        chunks = words.view(torch.int32).split(_CHUNK_WORDS)
        sums += [(weights[: len(chunk)] * chunk).sum() for chunk in chunks]
        counts.append(len(chunks))
    return [_short(each.tolist()) for each in torch.stack(sums).cpu().split(counts)]


def _short(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def hash_each(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Hashes the dtype, the layout and the bytes of each dense tensor."""
    contents: dict[str, object] = {}
    on_devices: dict[torch.device, list[str]] = {}
    for key, tensor in tensors.items():
        if tensor.is_cpu or not tensor.numel():
            contents[key] = native.hash_on_host(tensor.data_ptr(), tensor.nbytes)
        else:
            on_devices.setdefault(tensor.device, []).append(key)
    for keys in on_devices.values():
        contents.update(zip(keys, hash_on_device([tensors[key] for key in keys]), strict=True))
    return {
        key: _short((t.dtype, t.shape, t.stride(), contents[key])) for key, t in tensors.items()
    }


def hash_item(item: object) -> str:
    """Hashes a loader's item. Of an object of an unknown class, only the class's name counts."""
    return _short(_outline(item, _MAX_DEPTH))


def _outline(value: object, depth: int) -> object:
    if value is None or isinstance(value, (bool, int, float, str, bytes)):
        return value
    if isinstance(value, Tensor):
        if private.is_plain(value) and value.layout is torch.strided and not value.is_nested:
            dense = value.detach().resolve_conj().resolve_neg().contiguous()
            return hash_each({"": dense})[""]
    elif type(value).__module__ == "numpy" and not value.dtype.hasobject:  # type: ignore[attr-defined]
        return hashlib.blake2b(value.tobytes()).hexdigest()  # type: ignore[attr-defined]
    elif depth and isinstance(value, Mapping):
        return sorted(ascii(_outline(pair, depth)) for pair in value.items())
    elif depth and isinstance(value, (list, tuple)):
        return [_outline(each, depth - 1) for each in value]
    elif depth and dataclasses.is_dataclass(value):
        return [
            _outline(getattr(value, f.name, None), depth - 1) for f in dataclasses.fields(value)
        ]
    return type(value).__name__
