"""Every descriptor and option, dense and tabulated, against the NumPy oracle."""

import jax
import numpy as np
import pytest

from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._model.network import ACTIVATIONS, Layer
from tests.atomistic import oracle
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import slow_unless

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("ignore:more neighbours")]

# Options are combined, as each model costs two compilations. The structure has about 20 neighbours within 3 Å.
MODELS = {
    "se_e2_a, exclusions, parameters, gelu": {
        "types": 3,
        "sel": [10, 10, 11],
        "neuron": [2, 2, 5],
        "activation_function": "gelu_tf",
        "resnet_dt": True,
        "env_protection": 0.05,
        "exclude_types": [[1, 0]],
        "model": {"pair_exclude_types": [[2, 0]], "atom_exclude_types": [2]},
        "fitting": {"numb_fparam": 2, "numb_aparam": 1, "atom_ener": [-1.5, None], "neuron": [3, 6], "resnet_dt": True},
    },
    "se_e2_a, one side, sel too small": {
        "type_one_side": True,
        "sel": [5, 8],
        "exclude_types": [[1, 1]],
        "activation_function": "softplus",
    },
    "se_r": {"kind": "se_r", "exclude_types": [[0, 1]], "activation_function": "sigmoid"},
    "se_e3, sel too small": {"kind": "se_e3", "sel": [9, 12], "exclude_types": [[0, 0]]},
    "se_atten, not smooth": {"kind": "dpa1", "type_one_side": True, "concat_output_tebd": False, "sel": 19},
    "se_atten_v2, absent types": {
        "kind": "se_atten_v2",
        "types": 5,
        "exclude_types": [[0, 1]],
        "activation_function": "silu",
        "fitting": {"atom_ener": [None, 2.0], "numb_fparam": 1, "default_fparam": [0.7]},
    },
    "gates for each slot, sel too small": {
        "kind": [("dpa1", {"type_one_side": True, "sel": 19}), ("se_e3_tebd", {"rcut": 2.4, "sel": 9})],
        "types": 4,
        "model": {"pair_exclude_types": [[2, 0]]},
    },
    "hybrid with se_e3_tebd": {"kind": [("se_r", {"sel": [16, 0]}), ("se_e3_tebd", {"rcut": 2.4, "sel": [14]})]},
}
QUICK = ["se_e2_a, exclusions, parameters, gelu", "se_r", "se_atten_v2, absent types"]


def assert_like_oracle(model, tree, tolerance):
    types = min(3, len(model.type_map))
    positions, types, cell = random_structure(types=types)
    rng = np.random.default_rng(1)
    inputs = {}
    if tree["model"]["fitting"]["numb_aparam"]:
        inputs = {"fparam": rng.normal(size=2), "aparam": rng.normal(size=(len(types), 1))}
    result = model.evaluate(positions, types, cell, **inputs)

    energies = oracle.atomic_energies(tree, positions, types, cell, **inputs)
    np.testing.assert_allclose(result.atomic_energy, energies, rtol=1e-14, atol=tolerance)
    assert result.energy == pytest.approx(energies.sum(), rel=1e-14, abs=tolerance)
    assert np.abs(result.forces).max() > 1e-3
    for direction, strain in zip(rng.normal(size=(2, *positions.shape)), rng.normal(size=(2, 3, 3))):
        along = oracle.slope(tree, positions, types, cell, direction, **inputs)
        strained = oracle.slope(tree, positions, types, cell, 0, strain, **inputs)
        assert -np.vdot(result.forces, direction) == pytest.approx(along, abs=tolerance * abs(result.forces).sum())
        assert -np.vdot(result.virial, strain) == pytest.approx(strained, abs=tolerance * abs(result.virial).sum())


@pytest.mark.parametrize("name", slow_unless(QUICK, MODELS))
def test_dense_and_tabulated_models_agree_with_the_oracle(name):
    tree = model_tree(**MODELS[name])
    model = from_tree(tree)
    assert_like_oracle(model, tree, 1e-12)
    assert_like_oracle(model.tabulated(), tree, 5e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "is_tabulated"),
    [
        (MODELS["se_e2_a, exclusions, parameters, gelu"], True),
        pytest.param(MODELS["se_e2_a, one side, sel too small"], False, marks=pytest.mark.slow),
        pytest.param(MODELS["se_atten_v2, absent types"], True, marks=pytest.mark.slow),
        pytest.param(
            {"kind": [("se_r", {"sel": [16, 0]}), ("dpa1", {}), ("se_e3", {"rcut": 2.0})]},
            False,
            marks=pytest.mark.slow,
        ),
        ({"kind": "se_r", "fitting": {"neuron": [4, 4]}}, False),
    ],
    ids=["pooled", "crowded", "gated", "hybrid", "skip in the first layer"],
)
def test_hessians_agree_with_the_oracle(options, is_tabulated):
    model = from_tree(tree := model_tree(**options))
    structure, rng = random_structure(types=min(3, len(model.type_map))), np.random.default_rng(1)
    inputs = {"fparam": [0.1, 0.2], "aparam": rng.normal(size=(7, 1))} if model.numb_aparam else {}
    hessian = (model.tabulated() if is_tabulated else model).hessian(*structure, **inputs)
    np.testing.assert_allclose(hessian, hessian.T, atol=1e-12)
    for first, second in rng.normal(size=(2, 2, 7, 3)):
        want = oracle.curvature(tree, *structure, first, second, **inputs)
        assert first.ravel() @ hessian @ second.ravel() == pytest.approx(want, rel=1e-5 if is_tabulated else 1e-8)


def test_tensorflow_rules_remove_excluded_blocks_and_keep_the_nearest_of_each_type():
    tree = model_tree(**MODELS["se_e2_a, one side, sel too small"])
    frozen = tree | {"gradlib": {"format_version": 1, "rules": "tensorflow"}}
    assert_like_oracle(from_tree(frozen), frozen, 1e-12)

    structure = random_structure()
    for only_one_rule_matters in {"sel": [5, 8]}, {"exclude_types": [[1, 1]]}:
        plain = model_tree(type_one_side=True, **only_one_rule_matters)
        energies = [oracle.atomic_energies(t, *structure) for t in (plain, plain | {"gradlib": frozen["gradlib"]})]
        assert np.abs(energies[0] - energies[1]).max() > 1e-9


def test_three_body_gate_without_the_switch():
    tree = model_tree("se_e3_tebd", smooth=False, rcut=2.4)
    model = from_tree(tree)
    positions, types, cell = random_structure()
    features = model.descriptor(positions, cell, model.neighbors(positions, types, cell))
    np.testing.assert_allclose(features, oracle.features(tree, positions, types, cell), atol=1e-13)


def test_every_activation():
    x = np.linspace(-8, 8, 33)[:, None]
    values = jax.jit(lambda: {name: Layer(np.ones((1, 1)), None, None, name, False)(x) for name in ACTIVATIONS})()
    assert len(values) == 8
    for name, y in values.items():
        np.testing.assert_allclose(y, oracle.ACTIVATIONS[name](x), atol=1e-14, err_msg=name)
