"""A compressed TensorFlow graph has tables and no networks. The tables are the model."""

import jax
import numpy as np
import pytest

from gradlib import Table, atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic.formats.dp import nodes
from tests.atomistic.formats.model_files import (
    MODELS,
    EditedGraph,
    assert_model_gives_reference,
    assert_refused,
    references,
)
from tests.atomistic.test_reference_values import assert_close
from tests.atomistic.training import jobs

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

NAME = "v3_compressed_se_a.pb.gz"


@pytest.fixture(scope="module")
def model():
    return atomistic.load(MODELS / NAME)


@pytest.mark.slow
def test_it_is_tabulated_as_it_is(model):
    assert model.tabulated() is model
    assert (model.is_tabulated, model.has_networks, model.table_order) == (True, False, 2)
    assert list(model.tables) == ["se_e2_a O-O", "se_e2_a H-O", "se_e2_a O-H", "se_e2_a H-H"]
    assert model.parameters["descriptor"] == [{}]
    assert_model_gives_reference(model.with_parameters(model.parameters), NAME, 1e-12)


@pytest.mark.parametrize(
    "action",
    [
        lambda model: model.dense(),
        lambda model: model.measured(),
        lambda model: model.tabulated(1e-6),
        lambda model: model.tabulated(min_distance=0.1),
        lambda model: model.tabulated(order=3),
        lambda model: atomistic.load(MODELS / "v3_two_side.pb.gz").tabulated(like=model),
        lambda model: model.save("model.pth"),
        lambda model: atomistic.train(jobs.changed(model=None, training__training_data__systems=["."]), finetune=model),
    ],
)
def test_what_needs_the_networks_is_refused(model, action):
    with pytest.raises(ValueError, match="compressed TensorFlow graph") as refusal:
        action(model)
    assert "convert-backend" not in str(refusal.value)


@pytest.mark.slow
def test_tables_of_deepmds_usual_step_give_third_order_constants():
    tree = formats.read_model(MODELS / "v3_two_side.pb.gz")
    dense, inputs = from_tree(tree), references(NAME)["roomy"][0]
    curves, knots = dense.core.parts[0].curves, np.arange(-1, 12, 0.01)
    rows = [Table.from_function(lambda x, i=i: curves[i](x[None]), knots).coefficients[1:-1] for i in range(4)]
    tree["model"]["descriptor"]["stored_tables"] = nodes.stored_tables([(knots, np.asarray(each)) for each in rows])
    ours, theirs = (each.force_constants(**inputs, atoms=[0], order=3) for each in (from_tree(tree), dense))
    assert not from_tree(tree).has_networks
    assert_close(ours, theirs, 2e-5)


def test_a_file_of_format_3_opens_whole():
    path = MODELS.parent / "potential_v3.dp"
    tree = formats.read_model(path)
    assert tree["gradlib"]["format_version"] == 3
    assert "only gradlib" in tree["model"]["type"]
    assert_model_gives_reference(atomistic.load(path), NAME, 1e-12)


@pytest.mark.slow
def test_beyond_the_tables_it_follows_their_tangents_and_warns(model):
    inputs, _ = references(NAME)["roomy"]
    positions, distance = inputs["positions"].copy(), 0.8 * float(model.min_distance)
    positions[0] = positions[1] + [distance, 0, 0]
    with pytest.warns(UserWarning, match=f"closer than {model.min_distance:.3g} Å.*tangents"):
        result = model.evaluate(**inputs | {"positions": positions})
    neighbors = model.neighbors(positions, inputs["types"], inputs["cell"])
    energy, slopes = jax.value_and_grad(model.energy)(positions, inputs["cell"], neighbors)
    assert energy == pytest.approx(result.energy, rel=1e-13)
    assert_close(-slopes, result.forces, 1e-11)
    table = model.tables["se_e2_a O-H"]
    ends = table(table.knots[-1] + np.array([-1e-7, 0, 1]))
    assert_close(ends[2] - ends[1], (ends[1] - ends[0]) / 1e-7, 1e-5)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (3, 0.17, "does not divide"),
        (3, 0.001, "lacks the rows"),
        (4, 0.0, "lacks the rows"),
        (1, np.nan, "lacks the rows"),
    ],
)
def test_a_table_that_deepmd_would_misread_is_refused(tmp_path, place, value, cause):
    graph = EditedGraph("v3_compressed_se_a")
    name = next(node.input[1] for node in graph.message.node if node.op == "TabulateFusionSeA")
    info = np.frombuffer(graph.attribute(name, "value").tensor.content).copy()
    info[place] = value
    graph.set_constant(name, info)
    assert "convert-backend" not in assert_refused(graph.write(tmp_path), cause)
