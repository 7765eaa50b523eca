"""The learning curve: a file in DeePMD-kit's columns, and a picture of it."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradlib._core.files import atomic_write, naming_in_errors
from gradlib.atomistic._training.trainer.loss import Loss, LossSums

_SECONDS_BETWEEN_PICTURES = 30
_SETS = {"trn": "training", "val": "validation"}


def picture_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.png") if path.suffix.lower() == ".png" else path.with_suffix(".png")


class LearningCurve:
    """Keeps the file's rows from before `first_step`. The run will write the later ones again."""

    def __init__(self, path: Path, loss: Loss, has_validation: bool, first_step: int) -> None:
        self._path, self._shown = path, [True, *map(loss.has, loss.titles)]
        self._drawn = time.monotonic()
        self._titles = {"rmse": "root of the loss"} | {f"rmse_{term}": title for term, title in loss.titles.items()}
        self._names = [name for name, is_shown in zip(self._titles, self._shown) if is_shown]
        self._columns = [f"{name}_{end}" for name in self._names for end in ("val", "trn")[not has_validation :]]
        header = f"# {'step':5}{''.join(f' {name:>12}' for name in self._columns)}   lr"
        # A run that was killed may have left half a line.
        lines = path.read_text("utf-8", "replace").split("\n")[:-1] if first_step and path.exists() else []
        kept = [
            line for line in lines if not (word := line.strip().partition(" ")[0]).isdigit() or int(word) < first_step
        ]
        headers = [i for i, line in enumerate(kept) if line.startswith("# step")]
        if not headers or kept[headers[-1]] != header:
            headers.append(len(kept))
            kept += [header, "# An error is nan if no frame of the batch has that label"]
        self._rows = [list(map(float, line.split())) for line in kept[headers[-1] :] if line.strip()[:1].isdigit()]
        with atomic_write(path) as scratch:
            scratch.write_text("".join(f"{line}\n" for line in kept), "utf-8")

    def add(self, step: int, rate: float, sums: Sequence[LossSums]) -> dict[str, float]:
        """Writes a row and returns it as a dict. `sums` has those of validation, if any, and then those of training."""
        errors = np.transpose([each.root_means() for each in sums])[self._shown].ravel().tolist()
        with naming_in_errors(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(f"{step:7}{''.join(f' {error:12.2e}' for error in errors)}   {rate:.1e}\n")
        self._rows.append([step, *errors, rate])
        return dict(zip(["step", *self._columns, "lr"], self._rows[-1]))

    def draw(self, *, unless_recent: bool = False) -> None:
        if unless_recent and time.monotonic() < self._drawn + _SECONDS_BETWEEN_PICTURES:
            return
        from matplotlib import ticker
        from matplotlib.figure import Figure

        steps, *columns, _ = np.reshape(self._rows, (-1, len(self._columns) + 2)).T
        by_name = dict(zip(self._columns, columns))
        figure = Figure((3.6 * len(self._names), 3.2))
        figure.set_layout_engine("none")  # whatever the user's rcParams say
        figure.subplots_adjust(left=0.2 / len(self._names), right=0.98, bottom=0.15, top=0.9, wspace=0.3)
        for axes, name in zip(figure.subplots(1, len(self._names)), self._names):
            for end, label in _SETS.items():
                values = by_name.get(f"{name}_{end}", np.zeros(len(steps)))
                if (is_shown := values > 0).any():
                    axes.semilogy(steps[is_shown], values[is_shown], ".-", label=label, linewidth=1, markersize=2)
            axes.set(xlabel="step", title=self._titles[name])
            axes.yaxis.set_major_formatter("{x:g}")  # the default format takes a second to typeset
            axes.yaxis.set_minor_formatter(ticker.FuncFormatter(functools.partial(_minor_label, axes)))
        if figure.axes[0].lines:
            figure.axes[0].legend()
        with atomic_write(picture_path(self._path)) as scratch:
            figure.savefig(scratch, format="png")
        self._drawn = time.monotonic()


def _minor_label(axes: Any, value: float, _: Any) -> str:
    low, high = axes.get_ylim()
    return f"{value:g}" if high < 4 * low or (high < 100 * low and f"{value:e}"[0] in "25") else ""
