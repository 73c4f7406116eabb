"""The look that the docs' figures share."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

IMAGES = Path(__file__).parent.parent / "docs" / "images"
BLUE, ORANGE, GREY = "#1f6feb", "#d1570d", "#8c959f"

matplotlib.rcParams.update(
    {
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlelocation": "left",
        "axes.titleweight": "bold",
        "font.size": 10,
        "svg.hashsalt": "ferryq",  # the same figures give the same file
    }
)


def panels(count, height, **shared):
    figure = Figure(figsize=(10, height), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False, **shared)[0]


def save(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
    print(f"Wrote {path}")
