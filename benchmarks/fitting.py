"""`Table.fit` on trained embedding nets: the rows that each tolerance needs, and the time."""

import time

import jax

from benchmarks import harness, systems
from gradlib import atomistic


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    paths = sorted(systems.MODELS.glob("trained_*.dp"))
    models = {path.stem: atomistic.load(path, "float64") for path in paths} or {"water": systems.water_model()}
    rows = []
    for name, model in models.items():
        for tol in 1e-7, 1e-6:  # the first includes compiling
            start = time.perf_counter()
            tables = model.tabulated(tol=tol).tables.values()
            seconds = (time.perf_counter() - start) / len(tables)
            error = max(max(table.error) for table in tables)
            rows.append(
                [name, f"{tol:.0e}", len(tables), max(t.rows for t in tables), f"{error:.1e}", f"{seconds:.2f} s"]
            )
    harness.print_table("Fitting tables", ["model", "tol", "nets", "most rows", "error", "time per net"], rows)


if __name__ == "__main__":
    main()
