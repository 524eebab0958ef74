"""The commands `gradsync run` and `gradsync doctor`, and what `run` changes in its ranks.

`flags`, `launcher`, `supervisor` and `termination` run in the launcher's process.
`install_in_rank`, `store_prefix` and `uncaught_errors` run in each rank. This package may import
`_ddp`, `_watch`, `_observe`, `_session`, `_compat`, `_errors` and `_base`.
"""
