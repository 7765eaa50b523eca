"""`to_lammps`, with a stand-in for ML-IAP's data. tests/in_lammps has the real one."""

import ctypes
import os
import pickle
import sys
import types as python_types
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic._adaptors import lammps, lammps_units, ranks
from gradlib.atomistic._api.loading import from_tree
from gradlib.cli import main
from tests.atomistic import oracle
from tests.atomistic.mliap import CUPY, KokkosRank, Rank, computed
from tests.atomistic.trees import model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

TREE = model_tree(type_one_side=True, sel=[30, 30], fitting={"numb_fparam": 1, "numb_aparam": 2})
INPUTS = {"fparam": [0.4], "aparam": [0.3, -0.2]}


def instance_with(constants):
    """A stand-in for `lammps.lammps` during a run."""
    library = python_types.SimpleNamespace(lammps_is_running=lambda handle: 1)
    return python_types.SimpleNamespace(extract_global=constants.get, lib=library, lmp=None)


def assert_like_evaluate(model, structure, tolerance=1e-11):
    data, want = computed(atomistic.to_lammps(model), *structure), model.evaluate(*structure)
    for found, expected in zip((data.energy, data.eatoms, data.forces, data.virial), want):
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def unified(tmp_path_factory):
    """From the command's file, and compiled for the most crowded of the structures here."""
    folder = tmp_path_factory.mktemp("lammps")
    from_tree(TREE).tabulated().save(folder / "model.dp")
    words = ["lammps", folder / "model.dp", "-o", folder / "model.pkl", "--fparam", 0.4, "--aparam", 0.3, -0.2]
    assert main(list(map(str, words))) == 0
    unified = pickle.loads((folder / "model.pkl").read_bytes())
    computed(unified, *random_structure(9))
    return unified


def test_energies_forces_and_virial_are_the_oracles(unified):
    structure, rng = random_structure(7), np.random.default_rng(0)
    data, direction, strain = computed(unified, *structure), rng.normal(size=(7, 3)), rng.normal(size=(3, 3))
    inputs = {"fparam": np.array(INPUTS["fparam"]), "aparam": np.tile(INPUTS["aparam"], (7, 1))}
    want = oracle.atomic_energies(TREE, *structure, **inputs)
    assert unified.element_types == ["O", "H"] and data.energy == pytest.approx(want.sum(), abs=1e-8)
    np.testing.assert_allclose(data.eatoms, want, rtol=0, atol=1e-8)
    slope = -(data.forces * direction).sum() - (data.virial * strain).sum()
    assert slope == pytest.approx(oracle.slope(TREE, *structure, direction, strain, **inputs), abs=1e-8)


def test_drifting_numbers_of_atoms_and_pairs_compile_nothing(unified, compilations):
    @hypothesis.given(st.integers(1, 300), st.integers(0, 99))
    def check(copies, seed):
        """Many copies of a rank's atoms have its energies again and again, however they fall into blocks."""
        one = computed(unified, *random_structure(3 + seed % 5, seed=seed))
        many = python_types.SimpleNamespace(nlistatoms=copies * one.nlistatoms, npairs=copies * one.npairs)
        vars(many).update(
            {k: np.concatenate([vars(one)[k]] * copies) for k in ("ielems", "numneighs", "jelems", "rij")}
        )
        many.update_pair_forces = lambda slopes: np.testing.assert_allclose(-many.rij.T @ slopes, copies * one.virial)
        unified.compute_forces(many)
        np.testing.assert_allclose(many.eatoms, np.tile(one.eatoms, copies), rtol=1e-12)

    check()
    assert not compilations


def test_ranks_with_no_atoms_and_no_pairs(unified):
    assert computed(unified, *random_structure(), count=0).energy == 0
    lonely = np.array([[0.0, 0, 0], [9, 0, 0]]), np.array([1, 0]), None
    want = oracle.atomic_energies(TREE, *lonely, fparam=np.array([0.4]), aparam=np.tile(INPUTS["aparam"], (2, 1)))
    np.testing.assert_allclose(computed(unified, *lonely).eatoms, want, rtol=0, atol=1e-8)


@pytest.mark.parametrize("is_on_card", [False, True])
def test_the_data_of_kokkos_gives_the_same_numbers(unified, monkeypatch, is_on_card):
    monkeypatch.setitem(sys.modules, "cupy", CUPY)
    metal = instance_with({"units": "metal", "angstrom": 1, "boltz": 8.617343e-5})
    monkeypatch.setattr(lammps, "owner_of", {"the interface": metal}.__getitem__)  # its data does not lead to LAMMPS
    connected, lonely = copy_of(unified), (np.array([[0.0, 0, 0], [9, 0, 0]]), np.array([1, 0]), None)
    connected.interface = "the interface"
    for structure, count in (random_structure(7), None), (random_structure(7), 4), (lonely, None):
        want, rank = computed(unified, *structure, count=count), Rank(2 * unified.rcutfac, *structure, count)
        connected.compute_forces(data := KokkosRank(rank, is_on_card))
        assert data.energy == want.energy
        np.testing.assert_array_equal(data.energies, want.eatoms)
        np.testing.assert_array_equal(rank.forces, want.forces)


def test_refusals(unified, tmp_path):
    data = Rank(3.0, *random_structure())
    data.jelems[3] = -1
    with pytest.raises(ValueError, match="NULL in pair_coeff"):
        unified.compute_forces(data)
    data.jelems[3], data.numneighs[0] = 0, 6000
    with pytest.raises(ValueError, match="6000 neighbours"):
        unified.compute_forces(data)
    data = Rank(3.0, *random_structure())
    data.rij[0] = 0
    with pytest.raises(ValueError, match="atom 0 coincides with another"):
        unified.compute_forces(data)
    with pytest.raises(ValueError, match="needs fparam"):
        atomistic.to_lammps(unified.model)
    with pytest.raises(ValueError, match="PyTorch"):
        unified.pickle(tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        lammps.restored(3)


def test_a_file_of_format_1_gives_the_numbers_of_the_release_that_wrote_it():
    unified = pickle.loads((Path(__file__).parents[1] / "data" / "lammps_v1.pkl").read_bytes())
    data = computed(unified, np.array([[0, 0, 0], [1.0, 0, 0], [-0.3, 0.9, 0.2]]), np.array([0, 1, 1]), None)
    assert unified.model.is_tabulated and unified.element_types == ["O", "H"]
    np.testing.assert_allclose(data.eatoms, [-89.373410326322, -89.616820852269, -89.618875298609], rtol=0, atol=1e-9)
    np.testing.assert_allclose(data.forces[0], [0.021968080212, -0.066993493348, -0.014887442966], rtol=0, atol=1e-9)


def test_the_include_file_replaces_an_older_one_but_never_a_script_of_the_user(unified, tmp_path):
    for _ in range(2):
        unified.pickle(tmp_path / "model.pkl")
    (tmp_path / "water.in").write_text("units metal\n")
    with pytest.raises(ValueError, match=r"water\.in: it exists"):
        unified.pickle(tmp_path / "water")
    assert sorted(os.listdir(tmp_path)) == ["model.pkl", "model.pkl.in", "water.in"]
    assert (tmp_path / "water.in").read_text() == "units metal\n"


def test_lengths_energies_forces_and_the_virial_are_in_the_units_of_the_script(unified, monkeypatch):
    nano = {"units": "nano", "angstrom": 0.1, "boltz": 0.013806504}
    monkeypatch.setattr(lammps, "owner_of", lambda _: instance_with(nano))
    (positions, types, cell), connected = random_structure(7), copy_of(unified)
    connected.interface = "what LAMMPS sets"
    found, want = computed(connected, positions / 10, types, cell / 10), computed(unified, positions, types, cell)
    electronvolt = 1.602176634e-19 / 1e-21
    for name, factor in {"energy": 1, "eatoms": 1, "forces": 10, "virial": 1}.items():
        np.testing.assert_allclose(getattr(found, name), factor * electronvolt * getattr(want, name), rtol=1e-6)
    for change, message in ({"angstrom": 1.0}, "put `pair_style` after `units`"), ({"units": "lj"}, "`units lj`"):
        nano |= change
        with pytest.raises(ValueError, match=message):
            computed(connected, positions, types, cell)


def copy_of(unified):
    """It shares the compiled code, which a copy by way of `__reduce__` would not."""
    copy = object.__new__(type(unified))
    vars(copy).update(vars(unified))
    return copy


@hypothesis.given(st.integers(0, 2**64 - 1))
@hypothesis.example(0)
def test_an_object_that_does_not_lead_to_lammps_is_refused_without_a_crash(address):
    for wrapper in ctypes.c_void_p(address), object(), [address]:
        with pytest.raises(ValueError, match=r"include FILE\.in"):
            lammps_units.owner_of(wrapper)


@pytest.mark.parametrize(
    ("bound_to", "variables", "cores"),
    [
        (16, {}, 16),
        (16, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        (2, {"MPI_LOCALNRANKS": "4"}, 2),
        (8, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),3"}, 2),
        (16, {"OMPI_COMM_WORLD_LOCAL_SIZE": "32"}, 1),
    ],
)
def test_a_rank_keeps_to_its_cores(monkeypatch, bound_to, variables, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16 if pid else bound_to)), raising=False)
    monkeypatch.setattr(os, "environ", variables.copy())
    ranks.limit_xla_threads()
    assert ranks.own_cores() == cores == int(os.environ.get("PJRT_NPROC", bound_to))


@pytest.mark.parametrize(
    ("variables", "before", "card"),
    [
        ({}, "all", "all"),
        ({"SLURM_LOCALID": "0"}, "all", "all"),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "all", "0"),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "6", "SLURM_LOCALID": "0"}, "all", "2"),
        ({"MPI_LOCALRANKID": "3", "CUDA_VISIBLE_DEVICES": "2,5"}, "all", "1"),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, "all", "all"),
        ({"SLURM_LOCALID": "3", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "1", "1"),
    ],
)
def test_the_ranks_of_a_node_take_its_four_cards_in_turn(unified, monkeypatch, request, variables, before, card):
    monkeypatch.setattr(ranks.glob, "glob", lambda pattern: [f"/dev/nvidia{i}" for i in range(4)])
    monkeypatch.setattr(os, "environ", variables.copy())
    jax.config.update("jax_cuda_visible_devices", before)
    request.addfinalizer(lambda: jax.config.update("jax_cuda_visible_devices", "all"))
    atomistic.to_lammps(unified.model, **INPUTS)
    assert jax.config.read("jax_cuda_visible_devices") == card
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == variables.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:more neighbours")
@pytest.mark.parametrize(
    ("tree", "is_tabulated"),
    [
        (model_tree([("se_e2_a", {}), ("se_e3", {"rcut": 2.0})]), False),
        (model_tree(type_one_side=True, sel=[3, 4]), True),
        (model_tree("se_atten_v2", sel=[9]), True),
    ],
    ids=["two cutoffs", "sel by type overflows", "sel in all overflows"],
)
def test_other_layouts_of_slots(tree, is_tabulated):
    model = from_tree(tree)
    assert_like_evaluate(model.tabulated() if is_tabulated else model, random_structure(9))
