"""A rank under `gradsync run` that becomes the C++ client's check, with PyTorch's copy of NCCL.

Arguments: DEVICE PROGRAM TRANSPORT train|die
"""

import os
import re
import sys
from pathlib import Path

from one_host import claim_device


def main(device_type, program, transport, mode):
    device = claim_device(device_type, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    if nccl := re.search(r"(/\S*)/libnccl\.so", Path("/proc/self/maps").read_text()):
        paths = filter(None, [nccl[1], os.getenv("LD_LIBRARY_PATH")])
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(paths)
    os.execv(program, [program, transport, str(device.index or 0), mode])


if __name__ == "__main__":
    main(*sys.argv[1:])
