"""The commands `gradsync run`, `exec` and `doctor`, and what they change in their ranks.

`install_in_rank`, `store_prefix` and `uncaught_errors` run in each rank, `install` wherever it is
called, and the other modules in the launcher's process. This package may import `_recover`, `_ddp`,
`_watch`, `_observe`, `_session`, `_compat`, `_errors` and `_base`.
"""
