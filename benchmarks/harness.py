"""Timing, memory and printing for the benchmarks."""

import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib._core.machine import core_count

SHARED = Path(__file__).resolve().parents[2] / "shared"


class Timing(NamedTuple):
    """The median of several repeats, and their interquartile range as a fraction of it."""

    seconds: float
    spread: float

    def __str__(self) -> str:
        return f"{1e3 * self.seconds:.3g} ms ±{self.spread / 2:.0%}" if self.seconds < 1 else self.per(1, "s")

    def per(self, count: int, unit: str = "µs") -> str:
        scale = {"µs": 1e6, "ms": 1e3, "s": 1}[unit]
        return f"{scale * self.seconds / count:.4g} {unit} ±{self.spread / 2:.0%}"


def race(
    contestants: Mapping[str, Callable[[], Any]], *, repeats: int = 7, burst: float = 0.1, pause: float = 0.02
) -> dict[str, Timing]:
    """Times each function, in turns so that a change in the machine's load falls on all alike.

    A repeat is as many calls as fill `burst` seconds. The first call, which compiles, is not counted.
    """
    calls = {}
    for name, run in contestants.items():
        _seconds_per_call(run, 1)
        calls[name] = max(1, round(burst / _seconds_per_call(run, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, run in contestants.items():
            time.sleep(pause)  # idle threads of the last contestant spin for a while
            samples[name].append(_seconds_per_call(run, calls[name]))
    return {name: summary(times) for name, times in samples.items()}


def summary(times: list[float]) -> Timing:
    low, middle, high = statistics.quantiles(times, method="inclusive")
    return Timing(middle, (high - low) / middle)


def peak_bytes(function: Callable[..., Any], *args: Any) -> int:
    """The memory that XLA plans for one call: scratch and results, without the arguments."""
    plan = jax.jit(function).lower(*args).compile().memory_analysis()
    assert plan is not None
    return plan.temp_size_in_bytes + plan.output_size_in_bytes


def relative_error(got: Any, want: Any) -> float:
    """The largest difference, over the largest entry of `want`."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.abs(got.reshape(want.shape) - want).max(initial=0) / max(np.abs(want).max(initial=0), 1e-300)


def require_agreement(what: str, got: Any, want: Any, tolerance: float) -> None:
    """Stops the benchmark unless two pytrees agree, relative to the largest entry of each array."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if not (error := relative_error(a, b)) <= tolerance:
            raise SystemExit(f"{what}: the two sides differ by {error:.1e}, above {tolerance:.0e}")


def call(command: Sequence[str], folder: Path, variables: Mapping[str, str]) -> str:
    """What a program prints. If it fails, the benchmark stops."""
    done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{Path(command[0]).name} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table under its title and a line on the hardware and versions."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    print(f"\n## {title}\n\n{machine()}\n", *lines, sep="\n", flush=True)


def machine() -> str:
    """The device, the cores in use, and the versions that matter."""
    parts = [f"{_processor()}, {core_count()} cores", f"Python {platform.python_version()}", f"JAX {jax.__version__}"]
    if jax.default_backend() != "cpu":
        parts.insert(0, jax.devices()[0].device_kind)
    parts += [f"DeePMD-kit {peer.version}" for peer in metadata.distributions(name="deepmd-kit")]
    return "; ".join(parts)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())


def _seconds_per_call(run: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(run())
    return (time.perf_counter() - start) / calls
