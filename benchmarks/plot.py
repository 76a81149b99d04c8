"""Draws extra host memory over the time of a load."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS, PEERS
from benchmarks.results import GIB, MIB, OURS, SPEECHBRAIN, ScenarioResult

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_PALETTE = ("#D55E00", "#E69F00", "#009E73", "#56B4E9", "#CC79A7", "#333333", "#999999")
_COLOURS = {OURS: "#0072B2", **dict(zip(PEERS, _PALETTE, strict=True))}


def draw(result: ScenarioResult, path: Path) -> None:
    figure = Figure(figsize=(9, 4.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, trace in result.traces.items():
        seconds = [moment for moment, _ in trace]
        mebibytes = [extra / MIB for _, extra in trace]
        axes.plot(
            seconds,
            mebibytes,
            label=f"{CONTENDERS[name].label}\n{max(mebibytes):,.0f} MiB at the peak",
            color=_COLOURS[name],
            linewidth={OURS: 3.2, SPEECHBRAIN: 2.2}.get(name, 1.2),
            marker="o",
            markevery=[-1],
            zorder=3 if name == OURS else 2,
        )
    lowest = min(extra for trace in result.traces.values() for _, extra in trace)
    if lowest < -result.state_bytes / 10:
        note = "Below zero: an mmap loader has dropped the old state\nand not yet read the new."
        axes.text(0.99, 0.03, note, transform=axes.transAxes, ha="right", size=8, color="#555555")
    title = f"Reloading {result.state_bytes / GIB:.2g} GiB of model and AdamW state"
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_xlabel("seconds (a dot marks the end of the load)")
    axes.set_ylabel("extra host memory (MiB)")
    axes.set_xlim(left=0)
    axes.grid(axis="y", color="#E6E6E6")
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(loc="outside right center", frameon=False, fontsize=9, labelspacing=0.9)
    for name, text in zip(result.traces, legend.get_texts(), strict=True):
        text.set_fontweight("bold" if name == OURS else "normal")
    figure.savefig(path)
