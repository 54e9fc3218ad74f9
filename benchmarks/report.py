"""Tables and the plot."""

import re
import statistics


def _figure(number):
    return f"{number:.0f}" if 100 <= number < 1e6 else f"{number:.3g}" if number >= 10 else f"{number:.2g}"


def _is_ours(name):
    return name.startswith("softmaxx")


def ratio(measurements, ours="softmaxx"):
    """The fastest peer's time over ours."""
    peers = [each.seconds for name, each in measurements.items() if not _is_ours(name) and name != "floor"]
    return min(peers) / measurements[ours].seconds


def _cell(measurement):
    if measurement is None:
        return "n/a"
    return _figure(measurement.seconds * 1e6) + ("" if measurement.ulp is None else f" ({_figure(measurement.ulp)})")


def markdown(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def table(results):
    names = list(dict.fromkeys(name for each in sorted(results.values(), key=len, reverse=True) for name in each))
    ratios = {name: [ratio(each, name) for each in results.values()] for name in names if _is_ours(name)}
    head = ["case", *(name.replace("softmaxx", "ratio") for name in ratios), *names]
    rows = [
        [case.label, *(f"**{ratio(each, name):.2f}**" for name in ratios), *(_cell(each.get(name)) for name in names)]
        for case, each in results.items()
    ]
    means = [f"{statistics.geometric_mean(each):.2f}x, lowest {min(each):.2f}x" for each in ratios.values()]
    summary = f"Geometric mean {'; on tensors '.join(means)}.\n\n"
    return summary * (len(results) > 1) + markdown(head, rows)


def replace_section(path, name, text):
    """Rewrite what stands between a page's two markers for this suite."""
    pattern = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
    path.write_text(
        re.sub(pattern, lambda found: f"{found[1]}{text}\n{found[2]}", path.read_text(), count=1, flags=re.DOTALL)
    )


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([case.label for case in results], [ratio(each) for each in results.values()], color="#2b6cb0")
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title="float32 softmax", xlabel="speed-up over the fastest of SciPy, PyTorch, JAX and ONNX Runtime")
    figure.savefig(path, dpi=100)
