import os

import pytest

pytest.register_assert_rewrite("harness", "oracle")

for name in [name for name in os.environ if name.lstrip("_").startswith("GRADSYNC_")]:
    del os.environ[name]
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
# The ranks' fork server has to find the test modules before it is given this process's path.
os.environ["PYTHONPATH"] = os.path.dirname(__file__)


@pytest.fixture
def daemon():
    from harness import Daemon

    with Daemon() as running:
        yield running
