"""Runs PyTorch's own tests, from the installed package, with gradsync in place of its class."""

import unittest

from gradsync._launch.install_in_rank import replace_stock_class

replace_stock_class()

from torch.testing._internal.distributed import distributed_test  # noqa: E402


class Upstream(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()


if __name__ == "__main__":
    unittest.main()
