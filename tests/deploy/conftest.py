import pytest

pytest.register_assert_rewrite("engine", "stack")


@pytest.fixture(scope="session")
def docker():
    from engine import engine

    with engine():
        yield


@pytest.fixture(scope="session")
def cpp_images(docker):
    """The coordinator's and the C++ worker's images, built with neither Python nor CUDA."""
    from images import base, build

    bases = {"BASE": base("bare"), "BUILD_BASE": base("compiler")}
    return [build(target, **bases) for target in ["coordinator", "cpp-worker"]]


@pytest.fixture
def stack(cpp_images, tmp_path):
    from stack import Stack

    services = Stack(tmp_path)
    yield services
    services.down()
