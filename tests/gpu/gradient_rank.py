"""A rank under `gradsync run` that takes the named cases in turn, and stops at a failure.

Arguments: DEVICE BACKEND SCRATCH SECONDS_PER_CASE CASE...
"""

import faulthandler
import gc
import sys
import time
from pathlib import Path

import torch.distributed as dist

import notes
from cases import CASES
from rank import Rank


def main(device_type, backend, scratch, seconds_per_case, *names):
    rank, scratch = Rank.start(device_type, backend), Path(scratch)
    for name in names:
        print(f"rank {rank.index}: {name}", flush=True)
        notes.leave(scratch, f"began-{name}", rank.index)
        faulthandler.dump_traceback_later(float(seconds_per_case), exit=True)
        try:
            detail = CASES[name](rank)
            gc.collect()  # Shutting the case's communicators down is part of it.
            rank.runtime.synchronize()
        except Exception as error:
            text = f"rank {rank.index}: {type(error).__name__}: {error}".partition("\n")[0]
            notes.leave(scratch, f"error-{name}", rank.index, error=text, at=time.monotonic())
            raise
        notes.leave(scratch, f"done-{name}", rank.index, detail=detail)
        # No rank may fail the next case, and so end the job, before all have finished this one.
        dist.barrier(rank.host_group)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
