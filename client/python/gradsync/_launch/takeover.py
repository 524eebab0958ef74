"""What `gradsync run` changes in a process."""

from torch import nn

from gradsync._compat import torch_private as private
from gradsync._ddp.wrapper import DistributedDataParallel
from gradsync._launch import store_prefix, uncaught_errors
from gradsync._observe import observers
from gradsync._session import rendezvous


def replace_stock_class() -> None:
    """Makes PyTorch's DistributedDataParallel behave as gradsync's, and installs the observers.

    The class stays the same object, so `type(model) is DDP`, subclasses and earlier imports all
    hold.
    """
    stock = nn.parallel.DistributedDataParallel
    for name, member in vars(DistributedDataParallel).items():
        if callable(member) or isinstance(member, property):
            setattr(stock, name, member)
    observers.install()
    private.surround_rendezvous(store_prefix.for_new_default_group)
    # A rank that is stuck before its first collective then has a stack to show.
    private.on_default_group(created=rendezvous.launched_session)
    uncaught_errors.install()
