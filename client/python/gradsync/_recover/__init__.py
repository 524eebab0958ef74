"""Recovery: snapshots of a job's state, from which it goes on after a failure.

- `storage` has the formats of a snapshot, in memory and in the user's directory.
- `node` runs in the launcher. It owns the node's snapshots, and writes them to the directory.
- `state` turns a rank's objects, generators and loaders into plain data, and back.
- The modules here run in each rank. `run` joins them up for `resumable`, `trainer` and `lightning`.

This package may import `_ddp`, `_watch`, `_observe`, `_session`, `_compat`, `_errors` and `_base`.
"""
