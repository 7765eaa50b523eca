"""A potential as an ASE calculator."""

import os
from typing import Any

import ase
import ase.calculators.calculator
import ase.stress
import jax
import numpy as np
from numpy.typing import ArrayLike

from gradlib.atomistic import _arguments as arguments
from gradlib.atomistic._engine.evaluation import Evaluator
from gradlib.atomistic._loading import load
from gradlib.atomistic._model.model import is_ensemble
from gradlib.atomistic._potential import Potential

_INPUTS = ("fparam", "aparam")


class Calculator(ase.calculators.calculator.Calculator):
    """An ASE calculator of `energy`, `free_energy`, `energies`, `forces` and, given a cell with a volume, `stress`.

    It warns and raises like `Potential.evaluate`. A float64 model runs in float64 whatever `jax_enable_x64` is, and
    that setting is left alone. `set` changes `skin`, `fparam` or `aparam`.

    Args:
        model_or_path: a `Potential`, or a file that `load` reads.
        skin: how far beyond the cutoff the neighbour list reaches, in Å. The list is reused until the atoms' motion
            and the cell's strain have used this up. It changes no value.
        fparam: the frame parameters. The default is `atoms.info["fparam"]`, and then the model's own.
        aparam: the atom parameters. The default is `atoms.arrays["aparam"]`, and then `atoms.info["aparam"]`.

    Attributes:
        model: the `Potential`.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012
    default_parameters = {"skin": 0.5, "fparam": None, "aparam": None}  # noqa: RUF012

    def __init__(
        self,
        model_or_path: Potential | str | os.PathLike[str],
        *,
        skin: float = 0.5,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> None:
        if isinstance(model_or_path, str | os.PathLike):
            with jax.enable_x64(True):
                model_or_path = load(model_or_path)
        if not isinstance(model_or_path, Potential):
            raise TypeError(f"model_or_path must be a Potential or a path, but was a {type(model_or_path).__name__}")
        if is_ensemble(model_or_path):
            raise ValueError("the calculator needs a single model, not an ensemble; make one for each member")
        self._model = model_or_path
        self._evaluator = Evaluator(self._model, self.default_parameters["skin"])
        self._used_inputs: dict[str, Any] = dict.fromkeys(_INPUTS)
        super().__init__(skin=skin, fparam=fparam, aparam=aparam)

    @property
    def model(self) -> Potential:
        return self._model

    def set(self, **parameters: Any) -> dict[str, Any]:
        """Changes `skin`, `fparam` or `aparam`, and returns those that changed."""
        if unknown := sorted(parameters.keys() - self.default_parameters.keys()):
            raise ValueError(f"the calculator's parameters are skin, fparam and aparam, but {unknown[0]} was given")
        if "skin" in parameters:
            parameters["skin"] = arguments.checked_number("skin", parameters["skin"], zero=True)
        parameters |= {name: _copied(name, parameters[name]) for name in _INPUTS if name in parameters}
        changed = {name: new for name, new in parameters.items() if not np.array_equal(new, self.parameters[name])}
        self.parameters.update(changed)
        if changed:
            self.results, self._evaluator = {}, Evaluator(self.model, self.parameters["skin"])
        return changed

    def check_state(self, atoms: ase.Atoms, tol: float = 1e-15) -> list[str]:
        """What has changed since the last calculation. ASE itself would not notice `fparam` and `aparam`."""
        changes = super().check_state(atoms, tol)
        if changes:
            return changes
        return [name for name, new in self._inputs(atoms).items() if not np.array_equal(new, self._used_inputs[name])]

    def calculate(self, atoms: ase.Atoms | None = None, properties: Any = None, system_changes: Any = None) -> None:
        """Fills `results` with every property, since they all come from one pass."""
        self.results = {}
        atoms = self._given_or_last(atoms)
        self.atoms, self._used_inputs = atoms.copy(), self._inputs(atoms)
        found = self._evaluator(*arguments.for_host(self.model, atoms, None, None, None, **self._used_inputs))
        energy = float(found.energy)
        self.results = {
            "energy": energy,
            "free_energy": energy,
            "energies": found.atomic_energy,
            "forces": found.forces,
        }
        if atoms.cell.volume > 0:
            self.results["stress"] = ase.stress.full_3x3_to_voigt_6_stress(-found.virial / atoms.cell.volume)

    def get_hessian(self, atoms: ase.Atoms | None = None) -> np.ndarray:
        """The exact Hessian [3n, 3n] of `atoms`, by default those of the last calculation, in eV/Å²."""
        atoms = self._given_or_last(atoms)
        return self.model.hessian(atoms, **self._inputs(atoms))

    def _get_name(self) -> str:
        return "gradlib"

    def _given_or_last(self, atoms: ase.Atoms | None) -> ase.Atoms:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise ValueError("atoms must be given, since this calculator has seen none yet")
        return atoms

    def _inputs(self, atoms: ase.Atoms) -> dict[str, Any]:
        found = arguments.parameters_of(self.model, atoms, self.parameters["fparam"], self.parameters["aparam"])
        return {name: _copied(name, values) for name, values in found.items()}


def _copied(name: str, values: Any) -> np.ndarray | None:
    """A copy, so that a later change in place is seen as a change."""
    try:
        return None if values is None else np.array(values, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers, but was {values!r}") from None
