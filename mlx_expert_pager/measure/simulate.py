"""`mep simulate`: trace files through the policies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shard_tools.files import atomic
from shard_tools.formats.counts import Weights

from ..errors import UsageError
from ..placement import simulation
from ..placement.simulation import Outcome, Trace
from ..storage.traces import load_trace


def read(turns: Sequence[Path], learn: Sequence[Path] = ()) -> tuple[Trace, Weights | None]:
    """The turns as one trace, and the weights that the files in `learn` teach."""
    paths = [*turns, *learn]
    traces = [Trace(*load_trace(path)) for path in paths]
    shapes = [(len(t.experts), t.experts.shape[2], t.num_experts) for t in traces]
    for path, shape in zip(paths, shapes):
        if shape != shapes[0]:
            raise UsageError(f"{path} and {paths[0]} come from different models. Use one's traces.")
    return simulation.joined(traces[: len(turns)]), simulation.learned(traces[len(turns) :])


def compare(trace: Trace, weights: Weights | None, resident: float) -> dict[str, Outcome]:
    top_k, slots = trace.experts.shape[2], simulation.slots_per_layer(resident, trace.num_experts)
    if slots < top_k:
        raise UsageError(
            f"--resident {resident:g} gives a layer {slots} slots, and a token uses {top_k}. "
            f"Use at least {top_k / trace.num_experts:g}."
        )
    return {
        "mep": simulation.mep(trace, resident, weights),
        "lru": simulation.lru(trace, resident),
        "optimal": simulation.optimal(trace, resident),
    }


def plot(trace: Trace, weights: Weights | None, path: Path) -> None:
    figure = new_figure(path)
    least = trace.experts.shape[2] / trace.num_experts
    fractions = np.linspace(max(least, 0.1), max(least, 0.9), 9)
    results = [compare(trace, weights, fraction) for fraction in fractions]
    axes = figure.subplots()
    for name in results[0]:
        axes.plot(100 * fractions, [100 * r[name].miss_rate for r in results], "o-", label=name)
    axes.set(xlabel="experts with slots (%)", ylabel="misses (% of uses)", ylim=0)
    axes.legend()
    save_figure(figure, path)


def new_figure(path: Path) -> Any:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"{path} must end in .png, .svg or .pdf.")
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError("Plotting needs matplotlib. Run `pip install matplotlib`.") from error
    return Figure((6, 3.6), layout="constrained")


def save_figure(figure: Any, path: Path) -> None:
    with atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
