"""Runs the benchmarks, each in a process of its own: `python -m benchmarks [NAME ...]`."""

import subprocess
import sys

NAMES = (
    "lammps",
    "kernels",
    "tables",
    "fitting",
    "evaluate",
    "small_jobs",
    "training",
    "trainer",
    "commands",
    "dynamics",
    "prepared",
    "properties",
    "second_order",
    "tensors",
    "descriptors",
    "edges",
    "eam",
    "ops",
    "attention",
)


def main() -> int:
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        raise SystemExit(f"no benchmark is named {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    return max(abs(subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])) for name in names)


if __name__ == "__main__":
    sys.exit(main())
