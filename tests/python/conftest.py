"""Gives every test a clean environment, and provides the fixtures that all folders share."""

import os

import pytest

pytest.register_assert_rewrite("support")

for name in [name for name in os.environ if name.lstrip("_").startswith("GRADSYNC_")]:
    del os.environ[name]
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", GRADSYNC_HISTORY="off")
# Lets the ranks' fork server, and the scripts that tests launch, import `support`.
os.environ["PYTHONPATH"] = os.path.dirname(__file__)


def pytest_addoption(parser):
    parser.addoption("--gloo", action="store_true", help="use Gloo in place of shared memory")


def pytest_configure(config):
    if config.getoption("gloo"):
        os.environ["GRADSYNC_SHARED_MEMORY"] = "0"


@pytest.fixture
def two_hosts():
    """Two network namespaces that reach only each other."""
    from namespaces import two_hosts

    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture
def daemon():
    """A shared coordinator with the default settings."""
    from support.harness import Daemon

    with Daemon() as running:
        yield running
