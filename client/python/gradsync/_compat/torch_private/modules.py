"""The private attributes of `nn.Module`."""

from collections.abc import Iterator

from torch import Tensor, nn

MODULE_TABLES = "_parameters", "_modules"
"""The names of the dicts in which a module keeps its parameters and its submodules."""


def buffers(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, Tensor]]:
    """Like `named_buffers(remove_duplicate=False)`, from a result of `named_modules`."""
    for prefix, module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield (f"{prefix}.{name}" if prefix else name), buffer


def ignored_names(module: nn.Module) -> set[str]:
    """Returns the names of the parameters and buffers that the script has told DDP to ignore."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
