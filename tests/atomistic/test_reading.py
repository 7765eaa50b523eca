"""Trees that are unsupported or damaged are refused by name. Nothing here compiles a model."""

import copy
import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import from_tree, to_tree
from tests.atomistic.trees import model_tree

LAYER = "model.descriptor.embeddings.networks.0.layers.1"


def edited(tree, path, value):
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    node = tree
    for key in parents:
        node = node[key]
    node[last] = value(node[last]) if callable(value) else value
    return tree


@pytest.mark.parametrize(
    ("kind", "path", "value", "message"),
    [
        ("se_e2_a", "model.type", "spin_ener", "model.type = 'spin_ener' is not supported"),
        ("se_e2_a", "model.@version", 3, "model.@version = 3 is not supported"),
        ("se_e2_a", "model.descriptor.type", "dpa2", "descriptor.type = 'dpa2' is not supported"),
        ("se_e2_a", "model.descriptor.@version", 4, "descriptor.@version = 4"),
        ("se_e2_a", "model.descriptor.spin", {"use_spin": [True]}, "spin = {'use_spin'"),
        ("se_e2_a", "model.descriptor.env_mat.use_exp_switch", True, "use_exp_switch = True"),
        ("se_e2_a", "model.descriptor.embeddings.networks", None, "networks is null.*uncompressed graph"),
        ("se_e2_a", "model.descriptor.embeddings.networks", [None] * 4, "networks is null"),
        ("se_e2_a", "model.descriptor.embeddings.networks.1", None, r"networks\[1\] is missing.*Load that graph"),
        ("se_e2_a", "model.descriptor.embeddings.networks", lambda nets: nets[:3], "must have 4 entries"),
        ("se_e2_a", "model.descriptor.embeddings.@version", 2, "embeddings.@version = 2"),
        ("se_e2_a", "model.descriptor.type_one_side", True, "ndim must be 1"),
        ("se_e2_a", "model.descriptor.sel", [18], "one count for each"),
        ("se_e2_a", "model.descriptor.rcut", 0.5, "above rcut_smth"),
        ("se_e2_a", "model.descriptor.axis_neuron", 5, "at most the embedding's width"),
        ("se_e2_a", "model.descriptor.exclude_types", [[0, 2]], "pairs of types"),
        ("se_e2_a", "model.descriptor.@variables.dstd", lambda a: 0 * a, "dstd must be positive"),
        ("se_e2_a", "model.descriptor.@variables.davg", lambda a: a + 1, "davg is not zero for the three"),
        ("se_e2_a", "model.descriptor.@variables.davg", lambda a: a.cumsum(1), "davg differs between the slots"),
        ("se_e2_a", f"{LAYER}.activation_function", "silut:10", "activation_function = 'silut:10'"),
        ("se_e2_a", f"{LAYER}.activation_function", "silu", "must have the same layers"),
        ("se_e2_a", f"{LAYER}.@version", 3, r"layers\[1\].@version = 3"),
        ("se_e2_a", f"{LAYER}.@variables.w", lambda w: w * np.nan, "w must be finite"),
        ("se_e2_a", f"{LAYER}.@variables.w", np.transpose, r"w must be an array of shape \(2, any\)"),
        ("se_e2_a", "model.fitting.type", "dos", "fitting.type = 'dos'"),
        ("se_e2_a", "model.fitting.@version", 5, "fitting.@version = 5"),
        ("se_e2_a", "model.fitting.tot_ener_zero", True, "tot_ener_zero = True"),
        ("se_e2_a", "model.fitting.use_aparam_as_mask", True, "use_aparam_as_mask = True"),
        ("se_e2_a", "model.fitting.dim_case_embd", 2, "dim_case_embd = 2"),
        ("se_e2_a", "model.fitting.numb_fparam", 1, "fparam_avg is missing"),
        ("se_e2_a", "gradlib", {"format_version": 4}, "format_version = 4.*upgrade"),
        ("dpa1", "model.descriptor.attn_layer", 2, "attention_layers is missing"),
        ("dpa1", "model.descriptor.tebd_input_mode", "joined", "tebd_input_mode must be 'strip' or 'concat'"),
        ("dpa1", "model.descriptor.lmax", 2, "degree_gain_raw is missing"),
        ("dpa1", "model.descriptor.use_econf_tebd", True, "use_econf_tebd = True"),
        ("dpa1", "model.descriptor.@variables.davg", lambda a: a + np.eye(4)[0], "smooth_type_embedding = False"),
        ("se_e3_tebd", "model.descriptor.tebd_input_mode", "concat", "tebd_input_mode = 'concat'"),
        ([("se_r", {}), ("se_e3", {})], "model.descriptor.list.1.type", "dpa3", r"list\[1\].type = 'dpa3'"),
    ],
)
def test_refusals_name_the_file_the_key_and_its_value(kind, path, value, message):
    with pytest.raises(ValueError, match=f"cannot load my.dp: .*{message}"):
        from_tree(edited(model_tree(kind), path, value), "my.dp")


def places(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


WHOLE = model_tree(
    [("se_e2_a", {"type_one_side": True, "neuron": [2]}), ("se_atten_v2", {"neuron": [2]})],
    fitting={"neuron": [2], "numb_fparam": 1, "default_fparam": [0.5], "atom_ener": [1.0]},
) | {"gradlib": {"format_version": 1}, "model_def_script": {"descriptor": {}, "fitting_net": {}}}
DAMAGE = [
    None,
    "text",
    -1,
    10**400,
    1.5,
    np.nan,
    True,
    [],
    [None],
    [[7]],
    {},
    np.zeros(3),
    np.array("x"),
    np.ones((0, 2)),
]


@pytest.mark.slow
@settings(max_examples=400)
@given(place=st.sampled_from(list(places(WHOLE))), damage=st.sampled_from(DAMAGE))
def test_damage_anywhere_gives_a_model_or_a_value_error_that_names_the_file(place, damage):
    tree = edited(copy.deepcopy(WHOLE), ".".join(map(str, place)), damage)
    try:
        model = from_tree(tree, "my.dp")
    except ValueError as error:
        assert str(error).startswith("cannot load my.dp: ")
    else:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((model.core.parts, model.core.fitting)))
        assert from_tree(to_tree(model)).sel == model.sel


def test_dtype_is_the_files_unless_x64_is_off(tmp_path):
    formats.write_model(tmp_path / "wide.dp", model_tree())
    assert atomistic.load(tmp_path / "wide.dp").dtype == np.float64
    assert from_tree(model_tree(dtype="float32")).dtype == np.float32
    assert from_tree(model_tree(dtype="float32"), dtype="float64").dtype == np.float64
    with jax.enable_x64(False):
        with pytest.warns(UserWarning, match=r"wide\.dp.*jax_enable_x64"):
            model = atomistic.load(tmp_path / "wide.dp")
        assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32"}
        with warnings.catch_warnings(action="error"):
            from_tree(model_tree(), dtype="float32")
        with pytest.raises(ValueError, match="jax_enable_x64"):
            from_tree(model_tree(), dtype="float64")
    with pytest.raises(TypeError, match="float32 or float64"):
        from_tree(model_tree(), dtype="float16")
