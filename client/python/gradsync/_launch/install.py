"""Gets gradsync into processes that `gradsync run` did not start.

`import gradsync` imports this module, so it imports PyTorch only inside functions.
"""

import gc
import os
from pathlib import Path

from gradsync._base.settings import averages_bypass, is_disabled, setting
from gradsync._errors import UnsupportedError


def install_in_descendants() -> None:
    """Makes each Python that this process starts run _site/sitecustomize.py, which installs it."""
    bootstrap = str(Path(__file__).parents[1] / "_site")
    path = [entry for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if entry != bootstrap]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [bootstrap, os.pathsep.join(path)]))


def check_settings() -> None:
    """Raises ValueError for a bad setting, so that it is refused before any rank starts."""
    from gradsync._base.load import native

    native.check_settings()
    averages_bypass()


def refuse_recovery(option: str, where: str) -> UnsupportedError:
    return UnsupportedError(
        f"{option} does not work {where}: recovery needs `gradsync run`, which keeps the ranks' "
        "snapshots and restarts the ranks"
    )


def install() -> None:
    """Puts gradsync in place of DistributedDataParallel, in this process and in those it starts.

    Every rank must call this before it wraps a model, either before or after `init_process_group`.
    After it, the call waits for the other ranks to make it too. Further calls, and calls under
    `gradsync run` or `gradsync exec`, are harmless. With GRADSYNC_DISABLE, it does nothing.
    """
    if is_disabled():
        return
    if setting("GRADSYNC_RECOVER"):
        raise refuse_recovery("GRADSYNC_RECOVER", "with gradsync.install()")
    # Importing PyTorch may itself install gradsync, so that must come first.
    from torch import nn

    from gradsync._launch import install_in_rank

    if not install_in_rank.is_installed():
        if _has_instance(nn.parallel.DistributedDataParallel):
            raise UnsupportedError(
                "a model has already been wrapped in PyTorch's DistributedDataParallel; call "
                "gradsync.install() before that, or delete the wrapped model first"
            )
        install_in_rank.replace_stock_class()
    install_in_descendants()
    install_in_rank.begin_session()


def _has_instance(stock: type) -> bool:
    """Whether an object of PyTorch's class lives. It would break when the class is changed."""
    from gradsync._ddp.wrapper import DistributedDataParallel as Ours

    def is_found() -> bool:
        kinds = set(map(type, gc.get_objects()))
        return any(stock in kind.__mro__ and Ours not in kind.__mro__ for kind in kinds)

    if not is_found():
        return False
    gc.collect()
    return is_found()
