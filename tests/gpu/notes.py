"""How ranks tell the driver what happened. A note survives the death of the rank that left it."""

import json


def leave(scratch, topic, rank, **facts):
    draft = scratch / f"draft{rank}"
    draft.write_text(json.dumps(facts))
    draft.rename(scratch / f"{topic}.{rank}.json")


def read(scratch, topic):
    """Returns the facts that each rank noted on `topic`, by rank."""
    paths = sorted(scratch.glob(f"{topic}.*.json"))
    return {int(path.name.split(".")[1]): json.loads(path.read_text()) for path in paths}
