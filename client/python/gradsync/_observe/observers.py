"""Installs the hooks through which gradsync observes PyTorch."""

from gradsync._observe import collectives, data_parallel, loaders, process_groups


def install() -> None:
    """Installs the hooks that a job needs whether or not it wraps a model. Harmless to repeat."""
    collectives.install()
    process_groups.install()
    loaders.install()
    data_parallel.install()
