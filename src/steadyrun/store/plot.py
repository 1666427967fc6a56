"""A picture of a run's training and validation curves."""

import io
from collections import defaultdict

from steadyrun.base import files
from steadyrun.store import metrics
from steadyrun.store.folder import Folder

NAME = "curves.png"

_POINTS = 1000


def save(folder: Folder) -> None:
    files.write(folder.path / NAME, draw(folder))


def draw(folder: Folder) -> bytes:
    """The losses as a PNG. pyplot is avoided: it has global state, and may open a window."""
    import numpy as np
    from matplotlib.figure import Figure

    curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for row in metrics.read(folder.metrics):
        for name, value in row.items():
            is_loss = name == "loss" or (name.endswith("/loss") and not name.startswith("task/"))
            if is_loss and value is not None:
                curves[name].append((row["step"], value))

    figure = Figure(figsize=(7, 4), dpi=110)
    axes = figure.add_axes((0.11, 0.13, 0.86, 0.83), xlabel="step", ylabel="loss")
    for name, curve in sorted(curves.items(), key=lambda item: item[0] != "loss"):
        spans = np.array_split(np.array(curve), min(len(curve), _POINTS))
        steps, losses = np.array([span.mean(axis=0) for span in spans]).T
        label = "train" if name == "loss" else name.removesuffix("/loss")
        dotted = name != "loss" or len(curve) == 1
        # A set's name is the user's text, not a formula, and its letters may be in no font.
        safe = label.encode("ascii", "backslashreplace").decode().replace("$", r"\$").lstrip("_")
        axes.plot(steps, losses, marker="." if dotted else None, linewidth=1.2, label=safe or "set")
    axes.grid(alpha=0.3)
    if curves:
        axes.legend(loc="upper right")
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()
