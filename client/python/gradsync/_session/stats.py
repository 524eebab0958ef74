"""`gradsync.stats`. `import gradsync` imports this module, so it must not import PyTorch."""

import sys

_PHASES = ("input", "forward", "backward", "optimizer", "waiting")


def stats() -> dict[str, float]:
    """Returns this rank's figures for its latest step, as a flat dict for W&B or TensorBoard.

    The keys begin with `gradsync/`; docs/inspecting.md lists them. The dict is empty before the
    first step and outside a job. The call waits neither for other ranks nor for a GPU, so any one
    rank may make it.
    """
    rank_session = sys.modules.get("gradsync._session.rank_session")
    if rank_session is None or (session := rank_session.current()) is None:
        return {}
    step, working_us, waiting_us, slowest_rank = session.client.latest_step()
    if step == 0:
        return {}
    seconds = [microseconds / 1e6 for microseconds in (*working_us, waiting_us)]
    figures = {"step": step, "step_seconds": sum(seconds)}
    figures |= {f"{phase}_seconds": each for phase, each in zip(_PHASES, seconds, strict=True)}
    if slowest_rank is not None:
        figures["slowest_rank"] = slowest_rank
    return {f"gradsync/{name}": value for name, value in figures.items()}
