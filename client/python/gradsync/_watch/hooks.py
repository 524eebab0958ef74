"""Installs the hooks through which training is watched."""

import functools
from types import ModuleType
from typing import Any

import torch

from gradsync._base.imports import when_imported
from gradsync._compat import torch_private as private
from gradsync._observe import announcements, loaders, loss_scale
from gradsync._watch import backwards, batches, calls, discovery, epochs, optimizer_steps, updates
from gradsync._watch.watcher import Watcher, contained, watching


@watching
def _on_batch(watcher: Watcher, iterator: object, batch: object) -> None:
    epochs.note_batch(watcher, iterator)
    batches.note_batch(batch)


@contained
def _adapt(adapter: Any, module: ModuleType) -> None:
    adapter.surround_moves(module, calls.around_move)


@functools.cache
def install() -> None:
    """Harmless to repeat."""
    private.surround_backward(backwards.around_engine)
    loss_scale.install()
    optimizer_steps.install()
    optimizer_steps.before_update.append(updates.before_update)
    optimizer_steps.after_update.append(updates.after_update)
    announcements.listener = calls
    private.surround_method(torch.cuda.Stream, "wait_event", calls.around_stream_wait)
    epochs.install()
    loaders.listeners.append(_on_batch)
    for adapter in discovery.ADAPTERS:
        when_imported(adapter.MODULE, functools.partial(_adapt, adapter))
    when_imported(private.REPLICATE_MODULE, contained(private.note_replicated_models))
