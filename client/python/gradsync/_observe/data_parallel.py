"""Reports a script's use of `nn.DataParallel`, which does not average gradients across ranks."""

import functools
from typing import Any

from torch import nn

from gradsync._base import frames
from gradsync._session import rank_session


@functools.cache
def install() -> None:
    initialise = nn.DataParallel.__init__

    @functools.wraps(initialise)
    def initialise_and_notify(self: "nn.DataParallel[Any]", *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        wrapper = nn.parallel.DistributedDataParallel
        is_synchronised = any(isinstance(module, wrapper) for module in self.modules())
        if not is_synchronised and (client := rank_session.client()) is not None:
            client.note_data_parallel(frames.caller()[0])

    nn.DataParallel.__init__ = initialise_and_notify  # type: ignore[method-assign]
