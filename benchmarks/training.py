"""Training the standard water model on energies and forces: through tables, through networks, and in DeePMD-kit."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import ase
import jax
import numpy as np
import optax

from benchmarks import harness, systems
from gradlib import atomistic
from gradlib.atomistic._api.loading import to_tree

CONFIG = {
    "type_map": ["O", "H"],
    "descriptor": {
        "type": "se_e2_a",
        "sel": [46, 92],
        "rcut": 6.0,
        "rcut_smth": 0.5,
        "neuron": [25, 50, 100],
        "axis_neuron": 16,
        "type_one_side": True,
    },
    "fitting_net": {"neuron": [240, 240, 240], "resnet_dt": True},
}
ENERGY_WEIGHT = 0.1
TOLERANCE = 1e-5


def water_frames() -> list[atomistic.Frame]:
    """The DFT data in ../shared, or else shaken boxes labelled by a model with random weights."""
    if (folder := harness.SHARED / "deepmd" / "data" / "water").is_dir():
        return atomistic.read_frames(folder, CONFIG["type_map"])
    print("../shared is absent, so the frames are generated")
    teacher, rng, boxes = systems.water_model(), np.random.default_rng(0), []
    positions, types, cell = systems.water_box()
    for _ in range(20):
        atoms = ase.Atoms(
            np.take(["O", "H"], types), positions + rng.normal(0, 0.04, positions.shape), cell=cell, pbc=True
        )
        result = teacher.evaluate(atoms.positions, types, cell)
        atoms.info["energy"], atoms.arrays["forces"] = result.energy, result.forces
        boxes.append(atoms)
    return atomistic.read_frames(boxes, CONFIG["type_map"])


def loss(parameters: Any, model: atomistic.Potential, batch: atomistic.Batch) -> jax.Array:
    errors = batch.mean_squared_errors(model.with_parameters(parameters))
    return errors.forces + ENERGY_WEIGHT * errors.energy


class Run:
    """Adam on one model, whose step is compiled once for both the timing and the training."""

    def __init__(self, model: atomistic.Potential, batch: atomistic.Batch, steps: int) -> None:
        self.model, self.optimizer = model, optax.adam(optax.cosine_decay_schedule(1e-3, max(steps, 1), 0.01))
        self.restart()
        self.compiled = jax.jit(self._step, donate_argnums=(0, 1)).lower(*self.state, model, batch).compile()

    def restart(self) -> None:
        parameters = jax.tree.map(lambda array: array.copy(), self.model.parameters)
        self.state = parameters, self.optimizer.init(parameters)

    def step(self, batch: atomistic.Batch) -> Any:
        self.state = self.compiled(*self.state, self.model, batch)
        return self.state

    def first_gradient(self, batch: atomistic.Batch) -> Any:
        """Adam's first moment after one step, which is a fixed multiple of the gradient."""
        self.restart()
        return jax.tree.map(np.array, optax.tree_utils.tree_get(self.step(batch)[1], "mu"))

    def _step(self, parameters: Any, state: Any, model: atomistic.Potential, batch: atomistic.Batch) -> Any:
        updates, state = self.optimizer.update(jax.grad(loss)(parameters, model, batch), state)
        return optax.apply_updates(parameters, updates), state


def deepmd_step(model: atomistic.Potential, frames: list[atomistic.Frame]) -> Callable[[], Any] | None:
    """The same step on DeePMD-kit's PyTorch model, if that is installed. It finds its neighbours in every step."""
    try:
        import torch
        from deepmd.pt.model.model import BaseModel
    except (ImportError, RuntimeError):
        return None
    peer = BaseModel.deserialize(to_tree(model)["model"])
    positions, types, cell, energy, forces = (
        torch.tensor(np.array([getattr(frame, name) for frame in frames]))
        for name in ("positions", "types", "cell", "energy", "forces")
    )
    predict = functools.partial(peer, positions, types.long(), cell.reshape(-1, 9))
    ours = model.evaluate(frames[0].positions, frames[0].types, frames[0].cell).forces
    harness.require_agreement("DeePMD-kit's forces", predict()["force"][0].detach(), ours, _rounding(model))
    optimizer = torch.optim.Adam(peer.parameters(), 1e-3, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        found = predict()
        per_atom = (found["energy"][:, 0] - energy) / types.shape[1]
        (((found["force"] - forces) ** 2).mean() + ENERGY_WEIGHT * (per_atom**2).mean()).backward()
        optimizer.step()

    return step


def compare_steps(runs: dict[str, Run], batch: atomistic.Batch, frames: list[atomistic.Frame]) -> None:
    dense = runs["networks"].model
    gradients = [run.first_gradient(batch) for run in runs.values()]
    harness.require_agreement("the loss's gradient", *gradients, max(1e-5, _rounding(dense)))
    contestants: dict[str, Callable[[], Any]] = {name: functools.partial(run.step, batch) for name, run in runs.items()}
    if peer := deepmd_step(dense, frames):
        contestants["DeePMD-kit, PyTorch"] = peer
    timings = harness.race(contestants, repeats=5, burst=0.3)
    scratch = {name: run.compiled.memory_analysis().temp_size_in_bytes for name, run in runs.items()}
    rows = [
        [name, timing, f"{timing.seconds / timings['tables'].seconds:.2f}"]
        + (
            [f"{scratch[name] / 2**20:.0f} MiB", f"{scratch[name] / scratch['tables']:.2f}"]
            if name in runs
            else ["", ""]
        )
        for name, timing in timings.items()
    ]
    title = f"One step of Adam on {len(frames)} × {len(frames[0].types)} atoms, {dense.dtype}"
    harness.print_table(title, ["through", "time", "÷ tables", "scratch memory", "÷ tables"], rows)


def compare_training(
    runs: dict[str, Run], training: atomistic.Batches, validation: atomistic.Batches, steps: int
) -> None:
    """From the same weights and on the same batches. Both results are validated on their networks."""
    rows = [["untrained", "", *_errors(validation, runs["networks"].model), ""]]
    for name, run in runs.items():
        run.restart()
        start = time.perf_counter()
        for batch in training.shuffled(steps):
            jax.block_until_ready(run.step(batch))
        seconds = time.perf_counter() - start
        trained = run.model.with_parameters(run.state[0])
        drift = [max(table.error) for table in trained.measured().tables.values()] if trained.is_tabulated else []
        rows.append(
            [name, f"{seconds:.1f} s", *_errors(validation, trained.dense()), f"{max(drift):.0e}" if drift else ""]
        )
    header = ["through", "time", "force error, eV/Å", "energy error, meV/atom", "tables' error at the end"]
    harness.print_table(f"Validation after {steps} steps", header, rows)


def _errors(validation: atomistic.Batches, model: atomistic.Potential) -> list[str]:
    errors = validation.rmse(model)
    return [f"{errors.forces:.5f}", f"{1e3 * errors.energy:.2f}"]


def _rounding(model: atomistic.Potential) -> float:
    return 1e-9 if model.dtype == np.float64 else 2e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="of the training runs; 0 leaves them out")
    parser.add_argument("--batch", type=int, default=1, help="frames in a batch")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    frames = water_frames()
    split = len(frames) * 4 // 5
    dense = atomistic.create(CONFIG, frames[:split], key=jax.random.key(0), dtype=args.dtype)
    training = atomistic.Batches(dense, frames[:split], args.batch)
    batch = next(iter(training))
    models = {"tables": dense.tabulated(tol=TOLERANCE), "networks": dense}
    runs = {name: Run(model, batch, args.steps) for name, model in models.items()}
    compare_steps(runs, batch, frames[: args.batch])
    if args.steps:
        compare_training(runs, training, atomistic.Batches(dense, frames[split:], args.batch), args.steps)


if __name__ == "__main__":
    main()
