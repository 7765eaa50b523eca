"""Trains the copper model of `gradlib demo` on ASE's EMT, through tables. It needs optax, and a few minutes."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ase
import ase.build
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ase.calculators.emt import EMT

from gradlib import atomistic

CONFIG = {
    "type_map": ["Cu"],
    "descriptor": {"type": "se_e2_a", "rcut": 6.0, "sel": "auto:1.2", "neuron": [25, 50, 100], "axis_neuron": 4},
    "fitting_net": {"neuron": [32, 32], "resnet_dt": False},
}
LATTICE_CONSTANT = 3.59
COMPONENTS = 24
REPORTS = 8


def structures(count: int, rng: np.random.Generator) -> Iterator[ase.Atoms]:
    """Strained and shaken crystals of about 16 atoms: perfect, with a vacancy, or cut into slabs."""
    for index in range(count):
        if index % 8 == 7:
            surface = ase.build.fcc111 if index % 16 == 7 else ase.build.fcc100
            atoms = surface("Cu", (2, 2, 4), a=LATTICE_CONSTANT, vacuum=4.0, periodic=True)
        else:
            atoms = ase.build.make_supercell(ase.build.bulk("Cu", a=LATTICE_CONSTANT), _supercell(rng))
            if index % 8 == 3:
                del atoms[0]
        strain = rng.normal(0, 0.015) * np.eye(3) + rng.normal(0, 0.012, (3, 3))
        atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
        atoms.positions += rng.normal(0, 0.02 + 0.16 * rng.uniform() ** 2, atoms.positions.shape)
        atoms.calc = EMT()
        atoms.get_stress()  # with the energy and the forces
        yield atoms


def _supercell(rng: np.random.Generator) -> np.ndarray:
    """Sixteen primitive cells in a random shape, so that the frames hold displacements of many wave vectors."""
    while round(np.linalg.det(matrix := rng.integers(-3, 4, (3, 3)))) != 16:
        pass
    return matrix


class Whitening(NamedTuple):
    """Lets the optimiser see the fitting net's first layer as if it acted on the features' principal components.

    The features of a crystal are large, nearly constant and much alike. Without this, Adam needs far more steps.
    """

    mean: np.ndarray
    basis: np.ndarray

    @classmethod
    def of(cls, model: atomistic.Potential, batches: atomistic.Batches) -> "Whitening":
        describe = jax.jit(jax.vmap(atomistic.Potential.descriptor, (None, 0, 0, 0)))
        features = np.vstack(
            [np.asarray(describe(model, b.positions, b.cell, b.neighbors))[b.is_atom] for b in batches]
        )
        variances, axes = np.linalg.eigh(np.cov(features.T))
        basis = axes / np.sqrt(variances + 1e-6 * variances[-1])
        return cls(features.mean(0), basis[:, -COMPONENTS:])

    def start(self, parameters: Any) -> Any:
        first, *rest = parameters["fitting"]
        return parameters | {"fitting": [first | {"w": first["w"][:, :COMPONENTS]}, *rest]}

    def parameters(self, variables: Any) -> Any:
        first, *rest = variables["fitting"]
        w = self.basis @ first["w"]
        return variables | {"fitting": [{"w": w, "b": first["b"] - self.mean @ w}, *rest]}


def loss(model: atomistic.Potential, batch: atomistic.Batch) -> jax.Array:
    errors = batch.mean_squared_errors(model)
    # Relative to the frame's own forces, or the nearly still frames, which decide the phonons, would count for little.
    return (errors.forces + 4 * errors.energy + 0.2 * errors.virial) / (0.3**2 + jnp.mean(batch.labels.forces**2))


def train(model: atomistic.Potential, batches: atomistic.Batches, steps: int) -> Iterator[atomistic.Potential]:
    """Yields the model a few times along the way, and at the end."""
    fast = model.tabulated(tol=1e-7)
    whitening = Whitening.of(fast, batches)

    def adam(peak: float) -> optax.GradientTransformation:
        return optax.adam(optax.warmup_cosine_decay_schedule(0.0, peak, steps // 50, steps, peak / 1000), b2=0.99)

    # Whitening magnifies every change in the features, so the embedding net takes small steps.
    rates = {"descriptor": adam(4e-6), "fitting": adam(4e-3)}
    optimizer = optax.partition(rates, {name: name for name in rates})

    @jax.jit
    def step(variables: Any, state: Any, fast: atomistic.Potential, batch: atomistic.Batch) -> Any:
        value, gradient = jax.value_and_grad(lambda v: loss(fast.with_parameters(whitening.parameters(v)), batch))(
            variables
        )
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(variables, updates), state, value

    variables = whitening.start(model.parameters)
    state, losses = optimizer.init(variables), []
    for done, batch in enumerate(batches.shuffled(steps), 1):
        variables, state, value = step(variables, state, fast, batch)
        losses.append(float(value))
        if done % -(-steps // REPORTS) == 0 or done == steps:
            print(f"step {done}: loss {np.mean(losses):.2e}", flush=True)
            losses.clear()
            yield model.with_parameters(whitening.parameters(variables))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default=Path(__file__).resolve().parents[1] / "gradlib" / "data" / "copper.dp")
    parser.add_argument("--frames", type=int, default=320)
    parser.add_argument("--steps", type=int, default=5000)
    args = parser.parse_args(argv)
    with jax.enable_x64(True):
        frames = atomistic.read_frames(structures(args.frames, np.random.default_rng(0)), CONFIG["type_map"])
        held_out = len(frames) // 10
        model = atomistic.create(CONFIG, frames[held_out:], key=jax.random.key(0))
        for trained in train(model, atomistic.Batches(model, frames[held_out:]), args.steps):
            trained.save(args.output)
        errors = atomistic.Batches(trained, frames[:held_out]).rmse(trained)
    print(f"Wrote {args.output}. On other frames, its errors are {1e3 * errors.energy:.2f} meV/atom", end=" ")
    print(f"and {1e3 * errors.forces:.1f} meV/Å.")


if __name__ == "__main__":
    main()
