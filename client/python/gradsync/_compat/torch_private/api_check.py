"""Checks, when imported, that this PyTorch has the private API that gradsync uses."""

from operator import attrgetter

import torch
import torch.distributed as dist

from gradsync._errors import UnsupportedError

_OLDEST = (2, 11)
_DDP = "nn.parallel.DistributedDataParallel"
_C10D = "distributed.distributed_c10d"
_REQUIRED = f"""
    _disable_dynamo _foreach_copy_ _utils._get_device_index autograd.Variable._execution_engine
    _C._ImperativeEngine _C._current_graph_task_id _C._disabled_torch_dispatch_impl _C.Future
    _C._get_obj_in_tls _C._is_key_in_tls _C._stash_obj_in_tls
    _C._dispatch_get_all_op_names _C._dispatch_keyset_full_after _C.DispatchKey.BackendSelect
    _C._dynamo.eval_frame._FrameAction _C._dynamo.eval_frame._FrameExecStrategy
    _C._dynamo.eval_frame.set_code_exec_strategy
    _C._current_autograd_node _C._len_torch_dispatch_stack _C._are_functorch_transforms_active
    _C._is_tracing _foreach_norm nn.Module._call_impl nn.Module._compiled_call_impl
    nn.Module._replicate_for_data_parallel
    Tensor._cdata Tensor._post_accumulate_grad_hooks Tensor._version
    {_DDP}._inside_ddp_forward distributed.utils._to_kwargs
    {_C10D}._get_default_store {_C10D}._update_default_pg {_C10D}._world
    {_C10D}._new_process_group_helper {_C10D}._unregister_process_group {_C10D}.rendezvous
    distributed.ProcessGroup._start_coalescing distributed.ProcessGroup._end_coalescing
    utils.data.DataLoader._get_iterator utils.data.dataloader._BaseDataLoaderIter
    utils.data.dataloader._SingleProcessDataLoaderIter._next_index
    utils.data._utils.fetch._MapDatasetFetcher utils.data._utils.fetch._IterableDatasetFetcher
    distributed.ProcessGroup._device_types distributed.ProcessGroup._get_backend
    distributed.ProcessGroup.boxed distributed.ProcessGroup.unbox distributed.Work.unbox
""".split()
"""The private names that gradsync uses, relative to the `torch` module."""


def require(root: object, prefix: str, names: list[str]) -> None:
    """Raises UnsupportedError unless this PyTorch is supported, and `root` has all of `names`.

    `prefix` is the name of `root`, for the message.
    """

    def has(name: str) -> bool:
        try:
            attrgetter(name)(root)
        except AttributeError:
            return False
        return True

    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST:
        problem = "is too old"
    elif not dist.is_available():
        problem = "was built without torch.distributed"
    elif missing := [f"{prefix}.{name}" for name in names if not has(name)]:
        problem = f"lacks {', '.join(missing)}"
    else:
        return
    raise UnsupportedError(
        f"gradsync cannot work with PyTorch {torch.__version__}, which {problem}. It is tested "
        "with 2.11 and 2.16. Install one of those or a newer gradsync, or set GRADSYNC_DISABLE=1."
    )


require(torch, "torch", _REQUIRED)
