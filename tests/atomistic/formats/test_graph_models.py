import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import formats
from tests.atomistic import oracle
from tests.atomistic.formats.model_files import (
    MODELS,
    EditedGraph,
    assert_model_gives_reference,
    assert_refused,
    assert_same_tree,
    assert_tree_gives_reference,
    references,
    within_oracle,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("name", within_oracle("*.pb.gz"))
def test_tree_gives_the_graphs_energies(name):
    # TensorFlow's own gelu has 0.044715 as a float32 number, which is off by 3e-8 of itself.
    tolerance = 2e-6 if "float32" in name else 1e-8 if "gelu" in name else 1e-12
    assert_tree_gives_reference(formats.read_model(MODELS / name), name, tolerance)


def test_loaded_model_gives_the_graphs_forces_even_on_overflow():
    name = "v3_exclude_one_side.pb.gz"
    assert_model_gives_reference(atomistic.load(MODELS / name), name, 1e-12)


def test_the_crowded_structure_tells_the_overflow_rules_apart():
    tree = formats.read_model(MODELS / "v3_two_side.pb.gz")
    del tree["gradlib"]
    inputs, expected = references("v3_two_side")["crowded"]
    assert np.abs(oracle.atomic_energies(tree, **inputs) - expected["atomic_energy"]).max() > 1e-8


FROZEN = """published_mo.pb published_water.pb se_a_two_side.pth se_atten_v2.pth attention.pb hybrid.pb
    compressed_se_a.pb compressed_hybrid.pb compressed_se_atten_v2.pb expt_dpa4c.pt expt_se_e2_a.pt
    published_li_hybrid.pb published_mo_hybrid.pb published_w_hybrid.pb"""


@pytest.mark.slow
@pytest.mark.parametrize("name", FROZEN.split())
def test_reference_frozen_files(shared, name):
    expected = np.load(shared / "deepmd" / "frozen" / f"{name}.npz")
    model, structure = (
        atomistic.load(shared / "deepmd" / "frozen" / name),
        [expected[k] for k in ("coord", "atype", "cell")],
    )
    result = model.evaluate(*structure)
    for ours, theirs in (result.energy, "energy"), (result.forces, "force"), (result.virial, "virial"):
        np.testing.assert_allclose(ours, expected[theirs], 0, 1e-10 * np.abs(expected[theirs]).max())
    if "hessian" in expected:
        np.testing.assert_allclose(
            model.hessian(*structure), expected["hessian"], 0, 1e-8 * abs(expected["hessian"]).max()
        )


@pytest.mark.slow
def test_a_graph_tabulates_and_gives_hessians():
    tree = formats.read_model(MODELS / "v3_two_side.pb.gz")
    inputs, _ = references("v3_two_side")["roomy"]
    hessian = atomistic.load(MODELS / "v3_two_side.pb.gz").tabulated().hessian(**inputs)
    u, v = np.random.default_rng(0).normal(size=(2, 12, 3))
    expected = oracle.curvature(tree, inputs["positions"], inputs["types"], inputs["cell"], u, v)
    assert u.ravel() @ hessian @ v.ravel() == pytest.approx(expected, abs=1e-5 * np.abs(hessian).max())


@pytest.mark.parametrize(
    ("name", "descriptor", "fitting"),
    [
        ("gelu", "gelu", "gelu"),
        ("relu", "relu6", "relu"),
        ("softplus", "softplus", "sigmoid"),
        ("silu", "silu", "none"),
    ],
)
def test_activations_are_told_apart(name, descriptor, fitting):
    model = formats.read_model(MODELS / f"v3_{name}.pb.gz")["model"]
    assert (model["descriptor"]["activation_function"], model["fitting"]["activation_function"]) == (
        descriptor,
        fitting,
    )


def test_options_are_recovered():
    tree = formats.read_model(MODELS / "v3_one_side.pb.gz")
    script = tree["model_def_script"]
    assert script["type_map"] == ["O", "H"]
    wanted = {"sel": [12, 18], "neuron": [1, 2, 3], "axis_neuron": 2, "type_one_side": True, "resnet_dt": True}
    assert wanted.items() <= script["descriptor"].items()
    assert script["descriptor"]["rcut"] == pytest.approx(4.1, abs=5e-7)
    assert 1 < tree["@variables"]["min_nbor_dist"] < 2
    fitting = formats.read_model(MODELS / "v3_atom_ener.pb.gz")["model"]["fitting"]
    assert (fitting["atom_ener"], fitting["numb_fparam"], fitting["numb_aparam"]) == ([-1.5, None], 2, 1)


def test_names_of_layers_play_no_part(tmp_path):
    graph = EditedGraph("v3_gelu")
    kept = ("t_", "o_", "model_attr", "train_attr")
    names = {name: name if name.startswith(kept) else f"n{i}" for i, name in enumerate(graph.nodes)}
    for node in graph.message.node:
        node.name = names[node.name]
        node.input[:] = [names.get(name, name) for name in node.input]
    assert_same_tree(formats.read_model(graph.write(tmp_path)), formats.read_model(MODELS / "v3_gelu.pb.gz"))


def test_out_std_and_out_bias_are_folded_in(tmp_path):
    graph = EditedGraph("v3_atom_ener")
    scale, shift = np.array([1.5, 0.25]), np.array([-3.0, 7.0])
    graph.set_constant("model_attr/model_attr/t_out_std", scale)
    graph.set_constant("model_attr/model_attr/t_out_bias", shift)
    tree = formats.read_model(graph.write(tmp_path))
    inputs, expected = references("v3_atom_ener")["roomy"]
    wanted = expected["atomic_energy"] * scale[inputs["types"]] + shift[inputs["types"]]
    np.testing.assert_allclose(oracle.atomic_energies(tree, **inputs), wanted, 0, 1e-12)
    assert (tree["model"]["@variables"]["out_std"] == 1).all()


def test_a_graph_without_element_names_numbers_its_types(tmp_path):
    graph = EditedGraph("v1_two_side")
    graph.attribute("model_attr/tmap", "value").tensor.string_val[:] = [b""]
    assert atomistic.load(graph.write(tmp_path)).type_map == ("Type_0", "Type_1")


@pytest.mark.parametrize(
    ("name", "cause", "cause_without_script"),
    [
        ("modifier", "modifier", "modifier"),
        ("silut", "activation", "activation"),
        ("stripped_se_a", "se_a_ebd_v2", "not understood"),
        ("zbl", "use_srtab", "use_srtab"),
    ],
)
def test_other_graphs_are_refused(tmp_path, name, cause, cause_without_script):
    assert "convert-backend" not in assert_refused(MODELS / f"v3_refuse_{name}.pb.gz", cause)  # that would not help
    graph = EditedGraph(f"v3_refuse_{name}")
    graph.remove("train_attr/")
    assert_refused(graph.write(tmp_path), cause_without_script)


def unknown_operation(graph):
    graph.nodes["filter_type_0/Tanh"].op = "Elu"


def other_normalisation(graph):
    graph.set_constant(graph.nodes["filter_type_1/truediv"].input[1], 31.0)


def subtracted_skip(graph):
    graph.nodes["filter_type_0/add_1"].op = "Sub"


def other_columns(graph):
    products = [node for node in graph.message.node if node.op == "BatchMatMulV2" and node.name.startswith("filter")]
    graph.set_constant(graph.nodes[products[2].input[1]].input[1], [0, 0, 1])


def transposed_weights(graph):
    graph.attribute("layer_2_type_1/MatMul", "transpose_b").b = True


def scaled_coordinates(graph):
    graph.nodes[graph.nodes["ProdEnvMatA"].input[0]].op = "Mul"


def cycle(graph):
    graph.nodes["filter_type_0/Tanh"].input[0] = "o_energy"


def huge_tensor(graph):
    graph.nodes["filter_type_0/Reshape_1"].op = "Tile"
    graph.set_constant(graph.nodes["filter_type_0/Reshape_1"].input[1], [2**15, 2**15])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (unknown_operation, "Elu"),
        (other_normalisation, "descriptor is not that of"),
        (subtracted_skip, "skip connection"),
        (other_columns, "descriptor is not that of"),
        (transposed_weights, "atomic energy is not that of"),
        (scaled_coordinates, "inputs or attributes"),
        (cycle, "depends on itself"),
        (huge_tensor, "far larger"),
    ],
)
def test_a_graph_that_computes_something_else_is_refused(tmp_path, edit, cause):
    graph = EditedGraph("v3_two_side")
    edit(graph)
    assert_refused(graph.write(tmp_path), cause)


@pytest.mark.parametrize(
    ("name", "node", "value"),
    [
        ("v3_atten_smooth", "attention_layer_1/add/y", 19.0),
        ("v3_atten_smooth", "attention_layer_0/l2_normalize/Maximum/y", 100.0),
        ("v3_atten_strip", "truediv/y", 27.0),
        ("v3_se_r", "filter_type_all/mul/y", 0.25),
        ("v3_se_e3", "filter_type_all/mul_5/y", 0.02),
    ],
)
def test_other_arithmetic_in_any_descriptor_is_refused(tmp_path, name, node, value):
    graph = EditedGraph(name)
    graph.set_constant(node, value)
    assert_refused(graph.write(tmp_path), "descriptor is not that of")


def test_a_graph_whose_sel_was_changed_keeps_its_old_divisor(tmp_path):
    graph = EditedGraph("v3_two_side")
    graph.set_constant("descrpt_attr/original_sel", [15, 25])
    for centre in range(2):
        graph.set_constant(graph.nodes[f"filter_type_{centre}/truediv"].input[1], 40.0)
    changed, plain = (formats.read_model(path) for path in (graph.write(tmp_path), MODELS / "v3_two_side.pb.gz"))
    ours, theirs = (
        tree["model"]["fitting"]["nets"]["networks"][1]["layers"][0]["@variables"] for tree in (changed, plain)
    )
    np.testing.assert_allclose(ours["w"], theirs["w"] * (30 / 40) ** 2, rtol=1e-15)


@pytest.mark.parametrize("name", ["v3_three_types.pb.gz", "v2_atom_ener.pb.gz"])
def test_saving_keeps_a_graphs_values(tmp_path, name):
    atomistic.load(MODELS / name).save(tmp_path / "model.yaml")
    saved = formats.read_model(tmp_path / "model.yaml")
    assert_tree_gives_reference(saved, name, 1e-12)
    del saved["gradlib"]  # DeePMD-kit does not know our rules, and needs none while the neighbours fit
    inputs, expected = references(name)["roomy"]
    np.testing.assert_allclose(oracle.atomic_energies(saved, **inputs), expected["atomic_energy"], 0, 1e-12)


def test_a_file_that_deepmd_would_get_wrong_is_marked_for_gradlib_alone(tmp_path):
    """Here every layer has a skip connection, so no weights make the excluded pair's network zero."""
    model = atomistic.load(MODELS / "v3_exclude_two_side.pb.gz")
    with pytest.raises(ValueError, match=r"exclude_types.*Save it as \.dp"):
        model.save(tmp_path / "model.pb")
    model.save(tmp_path / "model.dp")
    saved = formats.read_model(tmp_path / "model.dp")
    assert saved["model"]["type"] != "standard"
    assert_tree_gives_reference(saved, "v3_exclude_two_side", 1e-12)
