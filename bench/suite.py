"""Runs the benchmarks, prints each figure beside its target, and draws them.

Exits with 1 if a target is missed. The benchmarks `network` and `recovery` need root.
"""

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure as Drawing

from figures import Figure
from measures import MEASURES
from step_time import quartiles, spread


def draw(title: str, figures: list[Figure], path: Path) -> None:
    """A bar for each figure, with its quartiles, and a mark at its target."""
    drawing = Drawing(figsize=(8, 1.1 + 0.45 * len(figures)), layout="constrained")
    # Figures of different kinds each get a scale of their own.
    targets = [figure.target for figure in figures if figure.target is not None]
    is_alike = max(targets) <= 4 * min(targets)
    rows = drawing.subplots(len(figures), sharex=is_alike, squeeze=False)[:, 0]
    for axes, figure in zip(rows, figures, strict=True):
        color = "tab:red" if figure.is_missed else "tab:blue" if figure.target else "tab:gray"
        axes.barh(f"{figure.name}: {figure.value:.2f}", figure.value, color=color)
        if figure.samples:
            low, _, high = quartiles(list(figure.samples))
            axes.plot([low, high], [0, 0], color="black", linewidth=1)
        if figure.target is not None:
            axes.axvline(figure.target, color="black", linestyle="--")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    drawing.suptitle(f"{title}\n(dashed: the target; less is better)", fontsize="medium")
    drawing.savefig(path)


def describe(figure: Figure) -> str:
    value = spread(list(figure.samples), 2) if figure.samples else f"{figure.value:.2f}"
    outcome = "MISSED" if figure.is_missed else "met"
    verdict = "" if figure.target is None else f"; target {figure.target:.3g}: {outcome}"
    return f"  {figure.name}: {value}{verdict}\n      {figure.detail}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--only", action="append", choices=list(MEASURES), help="may be repeated")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="DIR")
    options = parser.parse_args()
    names = options.only or list(MEASURES)
    if {"network", "recovery"}.intersection(names) and os.geteuid() != 0:
        parser.error("network and recovery need root; choose the others with --only")
    options.out.mkdir(parents=True, exist_ok=True)

    missed = 0
    for name in names:
        title, figures = MEASURES[name].__doc__.splitlines()[0], []
        print(title, flush=True)
        for figure in MEASURES[name](options.programs.resolve()):
            print(describe(figure), flush=True)
            figures.append(figure)
        missed += sum(figure.is_missed for figure in figures)
        (options.out / f"{name}.json").write_text(json.dumps(list(map(asdict, figures))) + "\n")
        draw(title, figures, options.out / f"{name}.png")
    print(f"{missed} missed. The figures and plots are in {options.out}.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
