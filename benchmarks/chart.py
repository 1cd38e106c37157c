"""A picture of the results, for `--chart`."""

from matplotlib.figure import Figure

STYLES = {
    "h5py": ("the better plain h5py loader", "s", "#d95f02"),
    "NumPy": ("NumPy, in memory", "D", "#999999"),
    "loader": ("H5Sequence", "o", "#1b6ca8"),
}


def draw(results, path):
    shown = [result for result in results if "h5py" in getattr(result, "rates", ())]
    figure = Figure(figsize=(9, 1.4 + 0.36 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for line, result in enumerate(shown):
        ours, theirs = result.rates["loader"], result.rates["h5py"]
        axes.plot([theirs, ours], [line, line], color="#cccccc", zorder=1)
        ratio = result.ratio("h5py")
        text = f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"
        axes.annotate(text, ((ours * theirs) ** 0.5, line - 0.18), ha="center", fontsize=8)
    for name, (label, marker, colour) in STYLES.items():
        points = [(r.rates[name], line) for line, r in enumerate(shown) if name in r.rates]
        if points:
            axes.scatter(*zip(*points, strict=True), label=label, marker=marker, color=colour)
    axes.set_yticks(range(len(shown)), [result.case for result in shown])
    axes.set(xscale="log", xlabel="shuffled rows per second", ylim=(len(shown) - 0.5, -0.8))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
