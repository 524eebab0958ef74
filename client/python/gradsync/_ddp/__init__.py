"""gradsync's DistributedDataParallel: connects a model's forwards and backwards to its reducer.

What all ranks must do alike is in C++ (client/reduce). This package decides which backward is a
step, allocates tensors, and calls the script's communication hook. It may import `_watch`,
`_observe`, `_session`, `_compat`, `_errors` and `_base`.
"""
