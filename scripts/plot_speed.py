"""Draws docs/images/speed.png from the tables of docs/benchmarks.md, so that the two cannot disagree."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
BARS = {
    **{
        f"dynamics in LAMMPS, {model}": rf"\| {model} (?:\|[^|]*){{4}}\| ([\d.]+) \|"
        for model in ("water", "molybdenum", "tungsten", "se_atten_v2")
    },
    "training step, against PyTorch": r"DeePMD-kit, PyTorch \|.*or ([\d.]+) times",
    **{f"{op} kernels": rf"\| {op} \|[^|]*ms[^|]*\|[^|]*\| ([\d.]+)" for op in ("se_a", "se_t", "se_r", "se_atten")},
}


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    ratios = [float(re.findall(pattern, page)[0]) for pattern in BARS.values()]
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    axes.bar_label(axes.barh(list(BARS), ratios, color=["C0" if r > 1 else "C7" for r in ratios]), fmt="%g×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over DeePMD-kit 3.2.0 (float64, two CPU cores)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=120)


if __name__ == "__main__":
    main()
