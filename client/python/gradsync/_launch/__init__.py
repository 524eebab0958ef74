"""The commands `gradsync run` and `gradsync doctor`, and what `run` changes in its ranks.

`install_in_rank`, `store_prefix` and `uncaught_errors` run in each rank, and the other modules in
the launcher's process. This package may import `_recover`,
`_ddp`, `_watch`, `_observe`, `_session`, `_compat`, `_errors` and `_base`.
"""
