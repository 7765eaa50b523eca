"""`create`: what it takes from the input and the frames, and what it refuses."""

import copy
import dataclasses
import warnings

import jax
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree, to_tree
from tests.atomistic import oracle
from tests.atomistic.training.data import CONFIG, OFFSETS, SMALL, TYPE_MAP, labelled

DESCRIPTORS = [
    {"type": "se_a", "n_axis_neuron": 2, "resnet_dt": True, "seed": 1, "_comment": "is skipped", **SMALL},
    {"type": "se_e2_r", "type_one_side": True, **SMALL},
    {"type": "se_e3", **SMALL, "rcut": 2.0},
    {"type": "se_atten", "attn_layer": 0, "stripped_type_embedding": True, "type_one_side": True, **SMALL},
    {"type": "se_atten_v2", "attn_layer": 0, "attn": 0, "sel": [30, 30], **SMALL},
    {"type": "se_e3_tebd", "tebd_input_mode": "strip", **SMALL, "rcut": 2.0},
]


@pytest.fixture(scope="module")
def frames():
    structures = [labelled(count, count, noise=0, fparam=[count, 1.0]) for count in (4, 5, 7)]
    return atomistic.read_frames([*structures, labelled(3, pbc=False, noise=0, fparam=[0, 1.0])], TYPE_MAP)


def create(frames, descriptor=None, fitting=None, key=0, **model):
    parts = {
        "descriptor": CONFIG["descriptor"] | (descriptor or {}),
        "fitting_net": CONFIG["fitting_net"] | (fitting or {}),
    }
    return atomistic.create(CONFIG | parts | model, frames, key=jax.random.key(key))


def surroundings(frames, rcut):
    """For every atom, by brute force: its type, and the types of its neighbours and the vectors to them."""
    for frame in frames:
        for i, (atoms, shifts) in enumerate(oracle.pairs_within(frame.positions, frame.cell, frame.pbc, rcut)):
            yield frame.types[i], frame.types[atoms], frame.positions[atoms] - frame.positions[i] + shifts @ frame.cell


def offsets(model):
    return to_tree(model)["model"]["@variables"]["out_bias"].ravel()


@pytest.mark.parametrize("protection", [0.0, 0.3])
def test_statistics_are_those_of_the_padded_environment_matrix(frames, protection):
    model = create(frames, {"sel": [20, 25], "env_protection": protection, "exclude_types": [[0, 0]]})
    matrices = [[], []]
    for centre, types, vectors in surroundings(frames, 3.0):
        r = np.linalg.norm(vectors, axis=1, keepdims=True)
        u = ((r - 0.8) / 2.2).clip(0, 1)
        rows = (1 - 10 * u**3 + 15 * u**4 - 6 * u**5) * np.hstack(
            [1 / (r + protection), vectors / (r + protection) ** 2]
        )
        rows = rows[types + centre > 0]
        matrices[centre] += [rows, np.zeros((45 - len(rows), 4))]
    stored = to_tree(model)["model"]["descriptor"]["@variables"]
    for t, rows in enumerate(map(np.vstack, matrices)):
        np.testing.assert_allclose(stored["davg"][t, 0], [rows[:, 0].mean(), 0, 0, 0], rtol=1e-10)
        np.testing.assert_allclose(stored["dstd"][t, 0], [rows[:, 0].std(), *[np.mean(rows[:, 1:] ** 2) ** 0.5] * 3])


def test_automatic_sel_and_the_shortest_distance(frames):
    found = list(surroundings(frames, 3.0))
    counts = np.array([np.bincount(types, minlength=2) for _, types, _ in found])
    assert create(frames).sel == tuple(4 * np.ceil(np.floor(1.1 * counts.max(0)) / 4))
    model = create(frames, {"type": "se_atten_v2", "attn_layer": 0, "sel": "auto:2"})
    assert model.sel == (4 * np.ceil(2 * counts.sum(1).max() / 4),)
    closest = min(np.linalg.norm(vectors, axis=1).min(initial=9) for *_, vectors in found)
    assert float(model.min_nbor_dist) == pytest.approx(closest, rel=1e-12)


def test_energy_offsets_are_fitted_in_float64_even_for_a_float32_model(frames):
    with jax.enable_x64(False), warnings.catch_warnings(action="error"):
        model = create(frames)
    assert model.dtype == np.float32
    np.testing.assert_allclose(offsets(model), OFFSETS, rtol=1e-12)


def test_offsets_that_are_given_stay_and_the_others_make_up_for_them(frames):
    total = 2 * OFFSETS.sum()
    for options, oxygen in [
        ({"fitting": {"atom_ener": [-400.0, None]}}, -400),
        ({"preset_out_bias": {"energy": [-1, None]}}, -1),
        ({"atom_exclude_types": [0]}, 0),
    ]:
        np.testing.assert_allclose(offsets(create(frames[:1], **options)), [oxygen, total / 2 - oxygen], atol=1e-9)


def test_frames_are_matched_to_the_config_by_symbol(frames):
    with pytest.warns(UserWarning, match="the frames hold no C"):
        other = create(frames, type_map=["H", "C", "O"])
    model = create(frames)
    assert other.sel == (model.sel[1], 0, model.sel[0])
    np.testing.assert_allclose(offsets(other), [OFFSETS[1], 0, OFFSETS[0]], atol=1e-9)
    np.testing.assert_allclose(np.asarray(other.core.parts[0].deviation)[[2, 0]], model.core.parts[0].deviation)
    with pytest.raises(ValueError, match="frame 0: the element 'H' is not in type_map"):
        create(frames, type_map=["O"])


def test_fparam_and_aparam_are_standardised(frames):
    frames = [dataclasses.replace(frame, aparam=frame.positions[:, :1]) for frame in frames]
    stored = to_tree(create(frames, fitting={"numb_fparam": 2, "numb_aparam": 1}))["model"]["fitting"]["@variables"]
    x = np.concatenate([frame.positions[:, 0] for frame in frames])
    np.testing.assert_allclose(
        [stored["fparam_avg"], stored["fparam_inv_std"]], [[4, 1], [1 / np.std([4, 5, 7, 0]), 100]]
    )
    np.testing.assert_allclose([stored["aparam_avg"], stored["aparam_inv_std"]], [[x.mean()], [1 / x.std()]])


def test_the_defaults_are_those_of_deepmd(frames):
    model = atomistic.create({"descriptor": {"type": "se_e2_a"}}, frames, key=jax.random.PRNGKey(0))
    embedding, fitting = model.parameters["descriptor"][0]["embedding"], model.parameters["fitting"]
    assert (model.type_map, model.rcut, model.dtype) == (("O", "H"), 6.0, np.float64)
    assert [layer["w"].shape for layer in embedding] == [(4, 1, 10), (4, 10, 20), (4, 20, 40)]
    assert [layer["w"].shape[1:] for layer in fitting] == [(160, 120), (120, 120), (120, 120), (120, 1)]
    assert ["idt" in layer for layer in fitting] == [False, True, True, False]
    assert np.std(np.asarray(fitting[0]["w"])) == pytest.approx(280**-0.5, rel=0.02)


def test_the_key_and_the_seeds_decide_the_weights_and_the_config_is_left_as_it_was(frames):
    before = copy.deepcopy(CONFIG)
    cases = (0, 1), (0, 1), (1, 1), (0, 2)
    first, again, *others = (create(frames, {"seed": seed}, key=key).parameters for key, seed in cases)
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, first, again)))
    assert not any(jax.tree.leaves([jax.tree.map(np.array_equal, first, other) for other in others]))
    assert before == CONFIG


def test_precision(frames):
    assert create(frames, {"precision": "float32"}).dtype == np.float32
    assert create(frames, {"precision": "float32"}, {"precision": "float64"}).dtype == np.float64
    with jax.enable_x64(False), pytest.warns(UserWarning, match="jax_enable_x64"):
        assert create(frames, {"precision": "float64"}).dtype == np.float32


def test_every_descriptor_is_created_and_saved(frames, tmp_path):
    config = {"descriptor": {"type": "hybrid", "list": DESCRIPTORS}, "fitting_net": {"neuron": [5, 5]}}
    model, frame = atomistic.create(config, frames, key=jax.random.key(0)), frames[0]
    assert list(model.descriptor_types) == [
        "se_e2_a",
        "se_r",
        "se_e3",
        "se_atten",
        "se_atten",
        "se_e3_tebd",
    ]
    assert [bool(np.any(part.mean)) for part in model.core.parts] == [True, True, True, False, True, False]
    model.save(tmp_path / "model.dp")
    tree = atomistic.formats.read_model(tmp_path / "model.dp")
    saved = dataclasses.replace(from_tree(tree).core, source_key=model.core.source_key)  # the file also has a date
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, saved, model.core)))
    features = oracle.features(tree, frame.positions, frame.types, frame.cell)
    assert np.shape(features) == (4, model.core.fitting.networks.inputs)
    assert tree["model_def_script"]["descriptor"]["list"][0]["sel"] == list(model.sel[:2])


def test_se_e2_r_has_a_network_for_each_pair_of_types_by_default(frames, tmp_path):
    config = {"descriptor": {"type": "se_e2_r", **SMALL}, "fitting_net": {"neuron": [3]}}
    model = atomistic.create(config, frames, key=jax.random.key(0))
    model.save(tmp_path / "model.dp")
    saved = atomistic.load(tmp_path / "model.dp")
    assert len(model.parameters["descriptor"][0]["embedding"][0]["w"]) == 4
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, saved.core.parts, model.core.parts)))


def test_data_stat_protect_bounds_the_deviation_of_parameters_and_not_dstd(frames):
    plain, protected = (
        to_tree(create(frames, None, {"numb_fparam": 2}, **options))["model"]
        for options in ({}, {"data_stat_protect": 0.5})
    )
    np.testing.assert_array_equal(*(tree["descriptor"]["@variables"]["dstd"] for tree in (plain, protected)))
    assert [tree["fitting"]["@variables"]["fparam_inv_std"][1] for tree in (plain, protected)] == [100, 2]


def test_a_sel_that_is_too_small_is_reported(frames):
    with pytest.warns(UserWarning, match=r"model\.descriptor\.sel is \[2, 2\], but the frames need \[\d+, \d+\]"):
        create(frames, {"sel": [2, 2]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"descriptor": {"neurons": [4]}}, r"model\.descriptor\.neurons is an unknown key; did you mean 'neuron'"),
        ({"descriptor": {"type": "se_e3"}}, r"model\.descriptor\.axis_neuron is an unknown key"),
        ({"fitting": {"zzz": 1}}, r"model\.fitting_net\.zzz is an unknown key"),
        ({"learning_rate": {}}, r"model\.learning_rate is an unknown key"),
        ({"descriptor": {"type": "dpa3"}}, "type = 'dpa3' is not supported"),
        ({"descriptor": {"type": "se_atten_v2", "attn_mask": True}}, "attn_mask = True is not supported"),
        ({"descriptor": {"type": "se_atten_v2", "attn_layer": 0, "lmax": 5}}, "lmax must be from 1 to 4"),
        ({"descriptor": {"type": "dpa4c"}}, "axis_neuron is an unknown key"),
        ({"descriptor": {"type": "se_atten_v2", "attn_layer": 0, "use_econf_tebd": True}}, "use_econf_tebd = True"),
        ({"descriptor": {"trainable": False}}, "trainable = False"),
        ({"descriptor": {"type": "se_atten_v2", "trainable_ln": False}}, "trainable_ln = False"),
        ({"descriptor": {"precision": "float16"}}, "precision = 'float16'"),
        ({"descriptor": {"activation_function": "silut"}}, "activation_function = 'silut'"),
        ({"fitting": {"type": "dos"}}, r"fitting_net\.type = 'dos'"),
        ({"fitting": {"dim_case_embd": 2}}, "dim_case_embd = 2"),
        ({"use_srtab": "zbl.txt"}, "sw_rmin is missing"),
        ({"spin": {"use_spin": [True]}}, r"model\.spin = "),
        ({"type_embedding": {}}, r"model\.type_embedding = "),
        ({"model_dict": {}, "shared_dict": {}}, "multi-task"),
        ({"type": "linear_ener"}, "type = 'linear_ener'"),
        ({"descriptor": {"sel": "automatic"}}, "sel must be"),
        ({"descriptor": {"sel": [8]}}, "sel must be one count for each of the 2 types"),
        ({"descriptor": {"sel": [8, -1]}}, "sel must be"),
        ({"descriptor": {"rcut": "6"}}, "rcut must be a finite number"),
        ({"descriptor": {"rcut": 0.85}}, "no atom of the frames has a neighbour"),
        ({"descriptor": {"neuron": []}}, "neuron must be"),
        ({"descriptor": {"axis_neuron": 5}}, "axis_neuron must be at most"),
        ({"descriptor": {"set_davg_zero": "false"}}, "set_davg_zero must be true or false"),
        ({"fitting": {"numb_fparam": 3}}, r"frame 0: fparam must have shape \(3,\)"),
        ({"fitting": {"numb_aparam": 1}}, "frame 0: this model needs aparam"),
        ({"fitting": {"numb_fparam": 2, "default_fparam": [1]}}, r"model\.fitting_net\.default_fparam must be 2"),
    ],
)
def test_refusals_name_the_key(frames, options, message):
    with pytest.raises(ValueError, match=message):
        create(frames, **options)


def test_bad_arguments(frames):
    key = jax.random.key(0)
    with pytest.raises(ValueError, match=r'pass config\["model"\]'):
        atomistic.create({"model": CONFIG}, frames, key=key)
    with pytest.raises(ValueError, match="at least one frame"):
        atomistic.create(CONFIG, [], key=key)
    with pytest.raises(TypeError, match="must come from read_frames"):
        atomistic.create(CONFIG, [labelled()], key=key)
    twins = dataclasses.replace(frames[1], positions=frames[1].positions[[0, 0, 2, 3, 4]])
    with pytest.raises(ValueError, match="frame 1: atoms 0 and 1 coincide"):
        atomistic.create(CONFIG, [twins], key=key)
