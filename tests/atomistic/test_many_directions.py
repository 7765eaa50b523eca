"""Second derivatives along few and along many directions take different ways, which must all be right."""

import jax
import numpy as np
import pytest

from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._engine import many_directions, site_terms
from tests.atomistic import oracle
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import slow_unless

pytestmark = pytest.mark.usefixtures("quick_compilation")

FITTING = {"neuron": [3], "numb_fparam": 1, "numb_aparam": 1}
TREES = {
    "by factors": model_tree(neuron=[3], fitting=FITTING),
    "by sites": model_tree(
        [("se_atten_v2", {"neuron": [2]}), ("se_e3", {"neuron": [2], "rcut": 2.0})], fitting=FITTING
    ),
}


def spying_on(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: calls.append(options) or function(*args, **options))
    return calls


@pytest.mark.parametrize("way", slow_unless(["by factors"], TREES))
def test_jax_hessian_works_out_each_atoms_term_once(way, monkeypatch):
    monkeypatch.setattr(many_directions, "_LEAST_FOR_FACTORS", 24)
    calls = spying_on(monkeypatch, many_directions, "_along_many")
    model, (positions, types, cell) = from_tree(TREES[way]), random_structure(8, edge=3.8)
    inputs, neighbors = (
        {"fparam": np.array([0.3]), "aparam": positions[:, :1] / 5},
        model.neighbors(positions, types, cell),
    )
    hessian = jax.jit(jax.hessian(lambda x: model.energy(x, cell, neighbors, **inputs)))(positions)
    assert calls
    for first, second in np.random.default_rng(0).normal(size=(2, 2, 8, 3)):
        want = oracle.curvature(TREES[way], positions, types, cell, first, second, **inputs)
        assert np.einsum("ia,iajb,jb", first, hessian, second) == pytest.approx(want, rel=1e-6)


@pytest.mark.slow
def test_that_hessian_has_derivatives_of_its_own_and_comes_in_reverse_mode_too():
    model, (positions, types, cell) = (
        from_tree(model_tree("se_r", types=1, sel=[24], neuron=[2])),
        random_structure(8, types=1),
    )
    neighbors, rng = model.neighbors(positions, types, cell), np.random.default_rng(0)
    weights, start = rng.normal(size=(8, 3, 8, 3)), (model.parameters, positions)
    direction = jax.tree.map(lambda array: rng.normal(size=array.shape), start)

    def loss(point):
        gradient = jax.grad(lambda x: model.with_parameters(point[0]).energy(x, cell, neighbors))
        return (jax.jacrev(gradient)(point[1]) * weights).sum()

    def on_host(step):
        parameters, x = jax.tree.map(lambda a, b: a + step * b, start, direction)
        return np.vdot(model.with_parameters(parameters).hessian(x, types, cell), weights)

    value, gradient = jax.jit(jax.value_and_grad(loss))(start)
    slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
    assert value == pytest.approx(on_host(0), rel=1e-10)
    assert slope == pytest.approx((on_host(1e-6) - on_host(-1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.slow
def test_the_rows_of_a_few_atoms_come_from_plain_derivatives(monkeypatch, tune):
    tune(hessian_block=1)
    calls, tree = spying_on(monkeypatch, site_terms, "hessian_blocks"), model_tree(neuron=[2])
    structure, rng = random_structure(24, edge=6.0), np.random.default_rng(0)
    rows = from_tree(tree).force_constants(*structure, atoms=[5, 0, 17])
    assert calls == [{"one_by_one": True}]
    first, second = np.zeros((24, 3)), rng.normal(size=(24, 3))
    first[[5, 0, 17]] = rng.normal(size=(3, 3))
    want = oracle.curvature(tree, *structure, first, second)
    assert np.einsum("ia,ijab,jb", first[[5, 0, 17]], rows, second) == pytest.approx(want, rel=1e-6)
