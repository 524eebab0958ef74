"""Modules."""

from collections.abc import Iterator

from torch import Tensor, nn

MODULE_TABLES = "_parameters", "_modules"


def buffers(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, Tensor]]:
    """`named_buffers` with duplicates, for modules that have been listed already."""
    for prefix, module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield (f"{prefix}.{name}" if prefix else name), buffer


def ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
