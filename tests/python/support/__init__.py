"""What the tests share: the harness that runs jobs, the oracle, models and test doubles."""
