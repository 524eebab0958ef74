"""Every use of PyTorch's private API, so that a new PyTorch calls for changes only here.

Importing this package raises UnsupportedError if part of that API is missing. When you use another
private name, add it to `api_check`. This package may import only `_errors`.

`surround_X(around)` patches PyTorch so that each X goes through `around`, which must call the
function that it is given. `on_X(callback)` only reports X. Patches are never undone.

The adapters of frameworks (`fsdp1`, `fsdp2`, `deepspeed_zero`, `sharding`, `hf_trainer` and
`lightning_fit`) are imported by name. `api_check` does not cover them, because a job can go on
without them.
"""

# The check comes first, because importing the other modules already uses private names.
from gradsync._compat.torch_private import api_check

# isort: split
from gradsync._compat.torch_private.autograd import (
    current_node,
    engine_context,
    engine_context_or_error,
    in_backward,
    last_factor,
    outside_engine_context,
    set_engine_context,
    surround_backward,
)
from gradsync._compat.torch_private.collectives import (
    call_unseen,
    intercept_collectives,
    intercept_functional_waits,
    is_future,
    on_completion_seen,
    plain_wait,
    substitute_futures,
    surround_coalescing,
    surround_wait,
    unseen_all_reduce,
    work_in,
)
from gradsync._compat.torch_private.data_loaders import (
    WORKERS,
    batches_taken,
    has_persistent_workers,
    sample_skipper,
    sampler_of,
    surround_fetch,
    surround_loaders,
)
from gradsync._compat.torch_private.devices import device_index, stream_of
from gradsync._compat.torch_private.elastic_agent import surround_agent, surround_rank_start
from gradsync._compat.torch_private.modules import (
    MODULE_TABLES,
    REPLICATE_MODULE,
    buffers,
    class_name,
    ignored_names,
    metric_state,
    named_parameters,
    note_replicated_models,
    replicated_model,
    surround_call,
)
from gradsync._compat.torch_private.optimizers import has_scripts_step_hooks
from gradsync._compat.torch_private.patching import (
    never_compiled,
    never_compiled_when_called_natively,
    surround_method,
)
from gradsync._compat.torch_private.process_groups import (
    NewGroup,
    all_groups,
    before_shutdown,
    default_store,
    has_failed,
    on_default_group,
    on_group_destroyed,
    on_timeout_set,
    surround_group_creation,
    surround_rendezvous,
    tcp_store_under,
    timeout_of,
)
from gradsync._compat.torch_private.stock_ddp import (
    add_stock_attributes,
    has_delayed_parameters,
    inside_ddp_forward,
    is_in_join,
    move_inputs,
)
from gradsync._compat.torch_private.tensors import (
    IMPLEMENTATION,
    copy_each,
    hook_first,
    hooks_of,
    is_local_shard,
    is_plain,
    largest_magnitudes,
    runs_eagerly,
    state_of,
    stored_rows,
    version_of,
)
