"""Compiles forces for an H100 that is not there, and lists the kernels with the bytes that each moves for an atom.

It needs JAX_PLATFORMS=cpu, and JAX's CUDA plugin and ptxas as `.ci/accelerators` installs them. An operand counts in
full even if it is sliced.
"""

import argparse
import functools
import math
import re

import jax

from benchmarks import large_systems, systems
from benchmarks.harness import print_table
from benchmarks.systems import Structure
from gradlib.atomistic import Potential
from gradlib.atomistic._engine.forces import no_sums
from gradlib.atomistic._engine.sources import ListSource
from gradlib.atomistic._engine.sums import add_blocks
from gradlib.atomistic._neighbors import building
from gradlib.atomistic._neighbors.structure import checked_structure
from gradlib.atomistic._runtime.tuning import GPU, tuned
from tests.tabulate.kernels.compile_for_cards import compiled_for

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*?)\)(?:,|$)")
_FREE = "parameter", "bitcast", "get-tuple-element", "constant", "tuple"
# The branches and loops of these programs are for rare cases, so a usual call finds each condition false.
_USUAL_PATH = re.compile(r"(?:branch_computations=\{|false_computation=|condition=)(%[\w.\-]+)")


def kernels(program: str, computation: str = "ENTRY") -> list[tuple[int, str, str]]:
    """The bytes read and written, the name and the source of each kernel of a usual call."""
    sizes, found, start = {}, [], program.index(f"\n{computation} ")
    for line in program[start : program.index("\n}", start)].splitlines():
        if instruction := _INSTRUCTION.match(line):
            name, result, kind, operands = instruction.groups()
            arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
            sizes[name] = sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", s))) for bits, s in arrays)
            if kind in ("conditional", "while"):
                found += kernels(program, _USUAL_PATH.search(line)[1])
            elif kind not in _FREE:
                read = sum(sizes.get(operand, 0) for operand in re.findall(r"%([\w.\-]+)", operands))
                found.append((sizes[name] + read, name, "".join(re.findall(r'op_name="([^"]*)"', line))[-60:]))
    return found


def programs(model: Potential, structure: Structure) -> dict[str, str]:
    """The compiled text of `evaluate`'s call after its search, and of the gradients of `energy`."""
    positions, types, cell = structure
    narrow, checked = model.core.host_variants(1)[0].model, checked_structure(model.type_map, *structure, None)
    pooled = building.for_host(building.search_for_host(checked, narrow.list_spec, 0.0), 0.0, pooled=True)
    operands = narrow, ListSource(checked, pooled).inputs, pooled.blocks, no_sums(narrow, len(pooled.types), "total")
    pure = positions, cell, model.neighbors(positions, types, cell)
    calls = {
        "evaluate": (functools.partial(add_blocks, pooled.layout), *operands),
        "grad(energy)": (large_systems.energy_forces_virial, model, *pure),
        "grad(prepared.energy)": (large_systems.energy_forces_virial, model.prepared(), *pure),
        "grad(prepared.energy), forces alone": (jax.grad(Potential.energy, 1), model.prepared(), *pure),
    }
    return {name: compiled_for("9.0", *call) for name, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="list every kernel")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    structure = systems.water_box(6)
    n, rows = len(structure[1]), []
    for dtype in large_systems.AGREEMENT:
        model = systems.water_model(dtype).tabulated()
        with tuned(GPU):
            found = {name: kernels(text) for name, text in programs(model, structure).items()}
        for name, listed in found.items():
            rows.append([dtype, name, len(listed), f"{sum(size for size, _, _ in listed) / n / 1e3:.0f}"])
            if options.each:
                each = ([f"{size / n / 1e3:.1f}", *names] for size, *names in listed)
                print_table(f"{name}, {dtype}", ["kB", "kernel", "from"], each)
    print_table(f"Energy, forces and virial of {n} water atoms", ["dtype", "through", "kernels", "kB per atom"], rows)


if __name__ == "__main__":
    main()
