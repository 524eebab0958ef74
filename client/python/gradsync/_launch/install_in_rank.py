"""Installs gradsync in a rank. _site/sitecustomize.py calls these by name."""

from torch import nn

from gradsync._base import launch_environment
from gradsync._base.imports import when_imported
from gradsync._compat import torch_private as private
from gradsync._ddp.wrapper import DistributedDataParallel
from gradsync._launch import store_prefix, uncaught_errors
from gradsync._observe import observers
from gradsync._session import joining, rendezvous
from gradsync._watch import hooks


def is_installed() -> bool:
    return nn.parallel.DistributedDataParallel.__init__ is DistributedDataParallel.__init__


def replace_stock_class() -> None:
    """Makes PyTorch's DistributedDataParallel behave as gradsync's, and installs all other hooks.

    The wrapper's methods and properties are copied onto PyTorch's class, which stays the same
    object. So `type(model) is DDP`, subclasses and earlier imports all keep working. Only the
    wrapper's own members are copied, so the wrapper must use neither mixins nor `super()`.
    """
    if is_installed():
        return
    stock = nn.parallel.DistributedDataParallel
    for name, member in vars(DistributedDataParallel).items():
        if callable(member) or isinstance(member, property):
            setattr(stock, name, member)
    observers.install()
    private.surround_rendezvous(store_prefix.for_new_default_group)
    # Connect as soon as there is a process group, so that the coordinator can get the stack of a
    # rank that hangs before its first collective.
    private.on_default_group(created=begin_session)
    uncaught_errors.install()


def prepare_recovery(starts_plainly: bool) -> None:
    """With `--recover`, installs the hooks of recovery, and those for frameworks' trainers."""
    # A standby process may outlast the launch that it has inherited, and serve the next one.
    launch = launch_environment.inherited()
    if launch is None or not launch.recovery_socket:
        return
    if not launch.started_this_process and launch_environment.current() is None:
        return
    from gradsync._compat.torch_private import hf_trainer, lightning_fit
    from gradsync._recover import lightning, member, run, trainer

    member.starts_plainly = starts_plainly
    run.install()
    when_imported(hf_trainer.MODULE, trainer.install)
    for name in lightning_fit.MODULES:
        when_imported(name, lightning.install)


def begin_session() -> None:
    """Joins the job of the default process group, if there is one. Harmless to repeat."""
    if (rendezvous.launched_session() or joining.joined_session()) is not None:
        hooks.install()
