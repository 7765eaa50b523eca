"""A potential as an ASE calculator."""

import copy
import functools
import operator
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ase
import ase.calculators.calculator
import ase.stress
import numpy as np
from numpy.typing import ArrayLike

from gradlib._core.advice import offering
from gradlib.atomistic._api import arguments
from gradlib.atomistic._api.arguments import checked_atoms
from gradlib.atomistic._api.ensemble import members
from gradlib.atomistic._api.loading import potential_from
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._engine.forces import Evaluation, Evaluator, heat_flux
from gradlib.atomistic.committee import require_different_members
from gradlib.atomistic.formats.structures import type_names

if TYPE_CHECKING:
    from ase.vibrations import VibrationsData

Source = Potential | str | os.PathLike[str]

_INPUTS = ("fparam", "aparam")


class Calculator(ase.calculators.calculator.Calculator):
    """An ASE calculator of `energy`, `free_energy`, `energies` and `forces`; given a volume, `stress` and `stresses`.

    It warns and raises like `Potential.evaluate`. A float64 model runs in float64 whatever `jax_enable_x64` is, and
    that setting is left alone. `set` changes any argument but the model.

    Args:
        model_or_path: a `Potential`, or a file that `load` reads. Or a committee: a list of those, or an ensemble from
            `stack`. Its results are means, and it adds the members' standard deviations: `energy_deviation`, and
            `forces_deviation` [n], that of each atom's force as a vector, as in DP-GEN.
        skin: how far beyond the cutoff the neighbour list reaches, in Å. The list is reused until the atoms' motion
            and the cell's strain have used this up. It changes no value.
        fparam: the frame parameters. The default is `atoms.info["fparam"]`, and then the model's own.
        aparam: the atom parameters. The default is `atoms.arrays["aparam"]`, and then `atoms.info["aparam"]`.
        types: for a model whose types are not elements: `{"O": "OW", "H": "HW"}`, or a type's name for each atom. The
            default is `atoms.arrays["type_name"]`, and then the elements.

    Attributes:
        model: the `Potential`, or a tuple of them if a list was given.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress", "stresses"]  # noqa: RUF012
    default_parameters = {"skin": 0.5, "fparam": None, "aparam": None, "types": None}  # noqa: RUF012

    def __init__(
        self,
        model_or_path: Source | Sequence[Source],
        *,
        skin: float = 0.5,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        types: type_names.Choice | None = None,
    ) -> None:
        listed = model_or_path if isinstance(model_or_path, list | tuple) else None
        if listed is not None and not listed:
            raise ValueError("a committee must have one or more models, but had none")
        models = tuple(potential_from("the calculator", each) for each in listed or [model_or_path])
        self._model = models if listed else models[0]
        self._members = [member for model in models for member in members(model)]
        self._is_committee = self._members[0] is not self._model
        if self._is_committee:
            require_different_members(self._members)
            self.implemented_properties = [*self.implemented_properties, "energy_deviation", "forces_deviation"]
        self._evaluators = [Evaluator(member.core, self.default_parameters["skin"]) for member in self._members]
        self._used_inputs: list[dict[str, Any]] = []
        self._wants_virials, self._virials = False, np.zeros((0, 3, 3))
        super().__init__(skin=skin, fparam=fparam, aparam=aparam, types=types)

    @property
    def model(self) -> Potential | tuple[Potential, ...]:
        return self._model

    def set(self, **parameters: Any) -> dict[str, Any]:
        """Changes `skin`, `fparam`, `aparam` or `types`, and returns those that changed."""
        if unknown := sorted(parameters.keys() - self.default_parameters.keys()):
            raise ValueError(
                f"the calculator's parameters are skin, fparam, aparam and types, but {unknown[0]} was given"
            )
        if "skin" in parameters:
            parameters["skin"] = arguments.checked_number("skin", parameters["skin"], zero=True)
        parameters |= {name: _copied(name, parameters[name]) for name in _INPUTS if name in parameters}
        if "types" in parameters:
            parameters["types"] = copy.copy(parameters["types"])
            for member in self._members:
                type_names.require_known(parameters["types"], member.type_map)
        changed = {name: new for name, new in parameters.items() if not np.array_equal(new, self.parameters[name])}
        self.parameters.update(changed)
        if changed:
            self.results, self._evaluators = (
                {},
                [Evaluator(each.core, self.parameters["skin"]) for each in self._members],
            )
        return changed

    def check_state(self, atoms: ase.Atoms, tol: float | None = None) -> list[str]:
        """What has changed since the last calculation. ASE itself would not notice `fparam` and `aparam`.

        By default any change counts, which is ten times as quick to test as ASE's tolerance of 1e-15.
        """
        changes = super().check_state(atoms, tol)
        if changes:
            return changes
        now, before = (each.arrays.get(type_names.COLUMN, ()) for each in (atoms, self._given_or_last(None)))
        if not np.array_equal(now, before):
            return [type_names.COLUMN]
        pairs = list(zip(self._inputs(atoms), self._used_inputs))
        return [name for name in _INPUTS if not all(np.array_equal(new[name], old[name]) for new, old in pairs)]

    @offering("types")
    def calculate(self, atoms: ase.Atoms | None = None, properties: Any = None, system_changes: Any = None) -> None:
        """Fills `results` from one pass. `stresses` cost more, so they are left out until they are first asked for."""
        self.results = {}
        atoms = self._given_or_last(atoms)
        self.atoms, self._used_inputs = atoms.copy(), self._inputs(atoms)
        self._wants_virials |= "stresses" in (properties or ())
        found, virials = zip(*(self._evaluate(member, atoms) for member in range(len(self._members))))
        energy, energies, forces, virial = (np.array(each) for each in zip(*found))
        self.results = dict.fromkeys(("energy", "free_energy"), float(energy.mean()))
        self.results |= {"energies": energies.mean(0), "forces": forces.mean(0)}
        if self._is_committee:
            self.results |= {"energy_deviation": float(energy.std()), "forces_deviation": forces.var(0).sum(1) ** 0.5}
        by_name = {"stress": virial.mean(0)}
        if self._wants_virials:
            self._virials = by_name["stresses"] = np.mean(virials, axis=0)
        if (volume := atoms.cell.volume) > 0:
            self.results |= {name: ase.stress.full_3x3_to_voigt_6_stress(-w / volume) for name, w in by_name.items()}

    def get_heat_flux(self, atoms: ase.Atoms | None = None) -> np.ndarray:
        """`Potential.heat_flux` of `atoms`, by default those of the last calculation, from the pass for the forces."""
        atoms = self._given_or_last(atoms)
        if not self._wants_virials:
            self._wants_virials, self.results = True, {}
        energies = self.get_property("energies", atoms)
        return heat_flux(energies, self._virials, *arguments.motion_of(atoms, None, None, len(atoms)))

    @offering("types")
    def get_hessian(self, atoms: ase.Atoms | None = None, indices: ArrayLike | None = None) -> np.ndarray:
        """The exact Hessian of `atoms`, by default those of the last calculation, in eV/Å².

        It is [3n, 3n], or [3m, 3m] among the m atoms of `indices`, in their order. Constraints are not applied.
        """
        atoms = self._named(self._given_or_last(atoms))
        chosen = None if indices is None else checked_atoms(indices, len(atoms), "indices")

        def of_member(model: Potential, inputs: dict[str, Any]) -> np.ndarray:
            if chosen is None:
                return model.hessian(atoms, **inputs)
            rows = model.force_constants(atoms, atoms=chosen, **inputs)[:, chosen]
            return rows.swapaxes(1, 2).reshape(3 * len(chosen), 3 * len(chosen))

        total = functools.reduce(operator.iadd, map(of_member, self._members, self._inputs(atoms)))
        return np.divide(total, len(self._members), out=total)

    def get_vibrations(self, atoms: ase.Atoms | None = None, indices: ArrayLike | None = None) -> "VibrationsData":
        """ASE's normal modes, from the exact Hessian among `indices`.

        The default is the atoms that are not fixed. As in ASE, `FixAtoms` fixes one, and so does any `FixCartesian`.
        """
        from ase.vibrations import VibrationsData

        atoms = self._given_or_last(atoms)
        indices = VibrationsData.indices_from_constraints(atoms) if indices is None else indices
        chosen = checked_atoms(indices, len(atoms), "indices")
        if not len(chosen) or len(set(chosen)) < len(chosen):
            raise ValueError(f"the atoms that vibrate must be one or more, each once, but were {chosen.tolist()}")
        return VibrationsData.from_2d(atoms, self.get_hessian(atoms, chosen), chosen.tolist())  # type: ignore[arg-type]

    def _evaluate(self, member: int, atoms: ase.Atoms) -> tuple[Evaluation, np.ndarray | None]:
        structure = arguments.for_host(
            self._members[member].core, self._named(atoms), None, None, None, **self._used_inputs[member]
        )
        evaluator = self._evaluators[member]
        return evaluator.with_atomic_virials(structure) if self._wants_virials else (evaluator(structure), None)

    def _named(self, atoms: ase.Atoms) -> ase.Atoms:
        return type_names.with_names(atoms, self.parameters["types"])

    def _get_name(self) -> str:
        return "gradlib"

    def _given_or_last(self, atoms: ase.Atoms | None) -> ase.Atoms:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise ValueError("atoms must be given, since this calculator has seen none yet")
        return atoms

    def _inputs(self, atoms: ase.Atoms) -> list[dict[str, Any]]:
        """`fparam` and `aparam` for each member."""
        given = self.parameters["fparam"], self.parameters["aparam"]
        found = (arguments.parameters_of(member.core, atoms, *given) for member in self._members)
        return [{name: _copied(name, values) for name, values in each.items()} for each in found]


def _copied(name: str, values: Any) -> np.ndarray | None:
    """A copy, so that a later change in place is seen as a change."""
    try:
        return None if values is None else np.array(values, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers, but was {values!r}") from None
