"""Training inputs: how they are read, what they mean, and what is refused."""

import collections
import itertools
import json
import math
import re
import shutil
from pathlib import Path

import h5py
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import yaml

from gradlib import atomistic
from gradlib.atomistic._training.section import Section
from gradlib.atomistic._training.trainer.input_file import read_input, standardised
from gradlib.atomistic._training.trainer.model_section import ModelSection
from gradlib.atomistic._training.trainer.schedule import checked_schedule
from gradlib.atomistic._training.trainer.systems import checked_data, read_systems
from gradlib.atomistic._training.trainer.training_input import TrainingInput
from gradlib.atomistic.formats.dp import yaml_text
from tests.atomistic.training.jobs import INPUT, VERSION_0, changed, write_system

CLEAN = {key: value for key, value in INPUT.items() if key != "_comment"}
TEXTS = {"json": json.dumps(INPUT, indent=2), "yaml": yaml.safe_dump(INPUT, default_flow_style=None)}
WAYS_TO_SAVE = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "tabs after colons": lambda text: text.replace(": ", ":\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \t\n\t\n"),
    "upper case": lambda text: re.sub(r"start_lr|training|se_e2_a|exp", lambda word: word[0].upper(), text),
    "exponents": lambda text: text.replace("0.001", "1E-3").replace(": 10", ": 1e+1").replace(": 2.5", ": 25e-1"),
    "whole floats": lambda text: re.sub(r"(: \d+)(?=[,\n}])", r"\1.00", text),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, ending, encoding="utf-8"):
    Path(f"input.{ending}").write_bytes(text.encode(encoding))
    return standardised(read_input(f"input.{ending}"))


@pytest.mark.parametrize("ending", TEXTS)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_file_as_people_save_it_reads_like_the_clean_one(way, ending):
    text = WAYS_TO_SAVE[way](TEXTS[ending])
    assert text != TEXTS[ending]
    assert json.dumps(read(text, ending.upper()), sort_keys=True) == json.dumps(CLEAN, sort_keys=True)


def test_yaml_has_no_octal_numbers_and_no_false_element():
    text = "a: [010, +.5, 1., 1.5D-3, −2, 1_000, TRUE, no, ~, '010', 1:30]\ntype_map: [No, N, Y]\n_c: 1\n_c: 2"
    assert read(text, "yml") == {
        "a": [10, 0.5, 1, 1.5e-3, -2, 1000, True, False, None, "010", "1:30"],
        "type_map": ["No", "N", "Y"],
    }
    assert read("a: &x {b: 1}\nc: {<<: *x, d: 2}", "yaml")["c"] == {"b": 1, "d": 2}


@hypothesis.given(st.text("-+−0123456789._:eEdDxNno", min_size=1, max_size=5))
@hypothesis.example("1D3")
@hypothesis.example("1e-3")
def test_text_that_looks_like_a_number_stays_text_in_a_saved_model(text):
    assert yaml_text.decode(yaml_text.encode({"name": text})) == {"name": text}


def test_paths_and_names_of_types_keep_their_case():
    entries = {"type_map": ["OW", "HO"], "systems": ["Data/A"], "disp_file": "LearningCurve.OUT"}
    assert read(json.dumps(entries), "json") == entries


@pytest.mark.parametrize(
    ("text", "ending", "cause"),
    [
        ('{"a": 1,\n}', "json", "line [12] is not valid JSON.*no comma before a closing bracket"),
        ('{\n"a": .5}', "json", r"line 2 is not valid JSON.*\.5.*numbers such as 0.5"),
        ('{"a": True}', "json", "True.*in lower case"),
        ('{"a": 1, "a": 2}', "json", "'a' is given twice"),
        ('{"a": 1, "A": 2}', "json", "'a' is given twice"),
        ("a: 1\na: 2", "yaml", "has the key 'a' twice"),
        ("a:\n\tb: 1", "yaml", "line 2 .*indented with a tab"),
        ("a:\xa01\nb: 2", "yaml", "Line 1 has a no-break space"),
        ("a: [1", "yaml", "not valid YAML"),
        ("a: !!python/name:os.getcwd", "yaml", "not valid YAML"),
        (" \n", "json", "it is empty"),
        ("[1]", "json", "must hold the sections"),
    ],
)
def test_other_files_are_refused_by_their_cause(text, ending, cause):
    with pytest.raises(ValueError, match=cause):
        read(text, ending)


def test_another_encoding_is_refused():
    with pytest.raises(ValueError, match="not UTF-8"):
        read(TEXTS["json"], "json", "utf-16")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"loss__start_pref_ae": 1}, "loss.start_pref_ae = 1 is not supported"),
        ({"loss__type": "dos"}, "loss.type = 'dos' is not supported"),
        ({"loss__start_pref_f": "1,5"}, "loss.start_pref_f must be a finite number, but was '1,5'"),
        ({"loss__use_huber": True, "loss__limit_pref_h": 1}, "loss.use_huber"),
        ({"loss__limit_pref_h": 1}, "no training frame has a hessian.npy"),
        ({"optimizer__type": "LKF"}, "optimizer.type = 'lkf' is not supported"),
        ({"training__opt_type": "LKF"}, "optimizer.type = 'lkf' is not supported"),
        ({"training__enable_ema": True}, "training.enable_ema = True is not supported"),
        ({"validating__full_validation": True}, "validating.full_validation"),
        ({"training__numb_stpes": 1}, "training.numb_stpes is an unknown key; did you mean 'numb_steps'"),
        ({"training__numb_steps": None}, "training.numb_steps is missing"),
        ({"training__numb_steps": 2.5}, "training.numb_steps must be an integer"),
        ({"training__stop_batch": 1}, "training.numb_steps is given twice"),
        ({"training__numb_epoch": 1}, "are both given"),
        ({"training__disp_file": "nowhere/curve"}, "cannot write nowhere/curve"),
        ({"training__training_data__systems": "gone"}, "names gone, which does not exist in the working folder"),
        ({"training__training_data__batch_size": "mix:3"}, "training.training_data.batch_size must be"),
        ({"training__training_data__batch_size": [1, 1]}, "one entry for each of the 1 systems"),
        ({"training__training_data__auto_prob": "prob_sys_size;0:2:1"}, "within the 1 systems"),
        ({"training__training_data__sys_probs": [0.5]}, "add up to 1"),
        ({"learning_rate__start_lr": math.nan}, "learning_rate.start_lr must be a finite number"),
        ({"learning_rate__warmup_steps": 10}, "must be below the run's 10 steps"),
        ({"model__descriptor__rcutt": 1}, "model.descriptor.rcutt is an unknown key"),
        ({"model__descriptor": {"type": "dpa3"}, "optimizer__type": "Muon", "model__fitting_net__x": 1}, "'dpa3'"),
        ({"model__use_srtab": "table.txt", "model__srtab_add_bias": False}, "model.srtab_add_bias = False"),
        ({"model__trainable": False}, "model.trainable is an unknown key"),
        ({"model__fitting_net__trainable": [True]}, "a list of these for the 2 layers"),
        ({"learning_rate__type": "cosine"}, "learning_rate.decay_steps is an unknown key"),
        ({"training__numb_steps": None, "training__numb_stpes": 1}, "numb_steps is missing, but there is 'numb_stpes'"),
        ({"training__disp_file": "data/type.raw"}, "cannot write data/type.raw: it is an input"),
        ({"training__disp_file": "model.dp"}, "cannot write model.dp twice"),
        ({"training__disp_file": "model.ckpt-7.dp"}, "one of the run's checkpoints"),
        ({"model__type_map": ["O"]}, "the element 'H' is not in type_map"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_before_any_work(changes, cause):
    write_system("data")
    with pytest.raises(ValueError, match=re.escape(cause)):
        atomistic.train(changed(**changes), "model.dp")
    assert [path.name for path in Path().iterdir()] == ["data"]


def test_weights_on_single_frames_are_refused():
    write_system("data")
    np.save("data/set.000/numb_copy", [1, 2])
    with pytest.raises(ValueError, match="data: numb_copy is not supported"):
        atomistic.train(INPUT)


def sections_in(entries, path=""):
    yield path
    for key, value in entries.items():
        if isinstance(value, dict):
            yield from sections_in(value, f"{path}{key}__")


WHOLE = changed(optimizer={}, validating={}, training__validation_data={"systems": "data"}, model__preset_out_bias={})


@pytest.mark.parametrize("path", list(sections_in(WHOLE)))
def test_every_section_refuses_a_key_that_nothing_reads(path):
    write_system("data")
    with pytest.raises(ValueError, match=f"^{path.replace('__', '.')}colour is an unknown key"):
        atomistic.train(changed(WHOLE, **{f"{path}colour": 1}))


def test_an_input_for_deepmd_kit_1():
    write_system("data")
    training = {"systems": "data", "set_prefix": "set", "batch_size": 1, "stop_batch": 50, "numb_test": 4}
    training |= {"warmup_steps": 5, "tensorboard": False, "load_ckpt": "model.ckpt", "opt_type": "adamw"}
    options = TrainingInput({"training": training, "with_distrib": False})
    assert options.training_data.get("systems") == ["data"] and options.steps(None) == 50
    assert checked_schedule(options.learning_rate, 50).rate(1) == pytest.approx(2e-4)
    assert (options.settings["optimizer.type"], options.settings["optimizer.weight_decay"]) == ("adamw", 0)


def test_an_input_for_deepmd_kit_0():
    write_system("data")
    options = TrainingInput(standardised(VERSION_0))
    descriptor = {"type": "se_e2_a", "sel": [8, 9], "rcut": 2.5, "rcut_smth": 0.5, "neuron": [2, 4], "axis_neuron": 2}
    assert options.model.entries["descriptor"] == descriptor | {"resnet_dt": False, "seed": 4}
    start = ModelSection(options, None)
    model = start.first_model(atomistic.read_frames("data", start.input_types), 0)
    assert model.type_map == ("O", "H") and [len(layer) for layer in model.parameters["fitting"]] == [2, 3, 2]
    assert (options.seed, options.steps(None), options.loss.limit) == (4, 40, (2, 1, 0, 0))
    assert checked_schedule(options.learning_rate, 40).rate(25) == pytest.approx(0.004 * 0.5**2)
    with pytest.raises(ValueError, match=r"use_smooth = False .* loc_frame"):
        atomistic.train(VERSION_0 | {"use_smooth": False})
    Path("data/type_map.raw").unlink()
    with pytest.raises(ValueError, match=r"type_map is missing, and no type_map\.raw"):
        atomistic.train(VERSION_0)


@pytest.mark.parametrize(
    ("in_input", "in_data", "in_model"),
    [("OS HO", "HO OS", "OS HO"), ("os ho", "", "os ho"), ("CU ag", "Ag Cu", "Cu Ag"), ("Cu Ag", "AG cu", "Cu Ag")],
)
def test_a_type_becomes_an_element_only_if_the_input_or_the_data_spells_it_so(in_input, in_data, in_model):
    write_system("data", type_map=in_data)
    start = ModelSection(TrainingInput(standardised(changed(model__type_map=in_input.split()))), None)
    frames = atomistic.read_frames("data", start.readable_types, elements=start.input_types)
    assert start.first_model(frames, 0).type_map == tuple(in_model.split())


def test_two_types_that_differ_in_case_do_not_become_one():
    write_system("data", type_map="CA Ca")
    for name in "CA", "Ca":
        with pytest.raises(ValueError, match=r"the element 'C[aA]' is not in type_map"):
            atomistic.train(changed(model__type_map=[name]))


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"decay_steps": 50}, {0: 1, 49: 1, 50: 0.1, 99: 0.1, 100: 0.01}),
        ({"decay_steps": 50, "smooth": True}, {25: 0.1**0.5}),
        ({"decay_steps": 5000}, {1: 1, 2: 0.01**0.02, 100: 0.01}),
        ({"decay_steps": 10, "decay_rate": 0.5}, {19: 0.5, 20: 0.25, 90: 0.01}),
        ({"type": "cosine", "warmup_ratio": 0.2, "warmup_start_factor": 0.5}, {10: 0.75, 20: 1, 60: 0.505, 100: 0.01}),
        ({"type": "wsd"}, {90: 1, 95: 1 / 50.5, 100: 0.01}),
        ({"type": "wsd", "decay_type": "linear", "decay_phase_ratio": 0.5}, {50: 1, 75: 0.505}),
    ],
)
def test_learning_rates(options, rates):
    schedule = checked_schedule(Section({"start_lr": 1, "stop_lr_ratio": 0.01, **options}), 100)
    assert {step: schedule.rate(step) for step in rates} == pytest.approx(rates)


@pytest.fixture(scope="module")
def three_systems(tmp_path_factory):
    """Of 3, 5 and 7 atoms, in 12, 8 and 4 frames. The last only numbers its types."""
    folder = tmp_path_factory.mktemp("systems")
    for name, atoms, frames in ("a", 3, 12), ("b", 5, 8), ("c", 7, 4):
        write_system(folder / name, atoms, frames, type_map="" if name == "c" else "O H")
    return str(folder)


def read_with_numbered_types(path):
    return atomistic.read_frames(path, ["O", "H"], elements=["O", "H"])


def systems_of(path, **options):
    return read_systems(checked_data(Section({"systems": path, **options})), read_with_numbered_types)


@pytest.mark.parametrize(
    ("options", "sizes", "weights"),
    [
        ({}, [11, 7, 4], [1, 1, 1]),
        ({"batch_size": "auto:6"}, [2, 2, 1], [6, 4, 4]),
        ({"batch_size": "max:6", "auto_prob": "prob_uniform"}, [2, 1, 1], [1, 1, 1]),
        ({"batch_size": 1, "auto_prob": "prob_sys_size; 0:2:0.5; 2:3:1.5"}, [1, 1, 1], [3, 2, 15]),
        ({"batch_size": [1, 1, 2], "sys_probs": [0.5, -1, -1]}, [1, 1, 2], [5, 4, 1]),
        ({"batch_size": 3, "sys_weights": [0, 1, 0]}, [3, 3, 3], [0, 1, 0]),
    ],
)
def test_batches_come_from_the_systems_with_their_probabilities(three_systems, options, sizes, weights):
    systems = systems_of(three_systems, **options)
    batches = [[systems.frames[i] for i in batch] for batch in itertools.islice(systems.batches(0), 4000)]
    assert all(len({frame.system for frame in batch}) == 1 for batch in batches)
    drawn = collections.Counter((len(batch[0].types), len(set(batch))) for batch in batches)
    shares = [drawn[key] / 4000 for key in zip([3, 5, 7], sizes)]
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.025) and sum(shares) == pytest.approx(1)


def test_a_system_weighs_as_much_as_the_whole_batches_in_each_of_its_sets():
    write_system("a", frames=7)
    shutil.copytree("a/set.000", "a/set.001")
    write_system("b", frames=12)
    assert systems_of(["a", "b"], batch_size=4).probabilities == pytest.approx([2 / 5, 3 / 5])


def test_mixed_and_filtered_batches_and_epochs(three_systems):
    mixed = systems_of(three_systems, batch_size="mixed:12")
    first = next(mixed.batches(0))
    assert len(first) == 12 and len({mixed.frames[i].system for i in first}) > 1 and mixed.steps_per_epoch == 3
    with pytest.warns(UserWarning, match="leaves out 1 of the 3 systems"):
        assert systems_of(three_systems, batch_size="filter:6").batch_sizes == [2, 1]
    assert systems_of(three_systems, batch_size=1, auto_prob="prob_uniform").steps_per_epoch == 36


@hypothesis.given(seed=st.integers(0, 2**40), size=st.sampled_from([1, 2, 3, 4, 6]))
@hypothesis.settings(suppress_health_check=list(hypothesis.HealthCheck))
def test_each_pass_takes_every_frame_once(three_systems, seed, size):
    batches = systems_of(f"{three_systems}/a", batch_size=size).batches(seed)
    first, second = np.reshape(list(itertools.islice(batches, 24 // size)), (2, 12)).tolist()
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_a_group_of_an_hdf5_file():
    with h5py.File("all.hdf5", "w") as file:
        for name, atoms in ("small", 3), ("large", 5):
            arrays, file[f"{name}/type.raw"] = write_system(name, atoms)
            for label, array in arrays.items():
                file[f"{name}/set.000/{label}.npy"] = array.reshape(2, -1)
    assert [len(frame.types) for frame in systems_of("all.hdf5#/small").frames] == [3, 3]
    assert len(systems_of("all.hdf5").spans) == 2
    with pytest.raises(ValueError, match=r"all\.hdf5#/other cannot be read"):
        systems_of("all.hdf5#/other")


def test_hessians_are_read_on_request_without_virtual_atoms():
    arrays, types = write_system("data", 3, labels=["hessian"])
    np.save("data/set.000/real_atom_types", [types, [types[0], -1, types[2]]])
    whole, short = atomistic.read_frames("data", ["O", "H"], hessians=True)
    np.testing.assert_array_equal(whole.hessian, arrays["hessian"][0])
    np.testing.assert_array_equal(short.hessian, np.delete(np.delete(arrays["hessian"][1], [3, 4, 5], 0), [3, 4, 5], 1))
    assert atomistic.read_frames("data", ["O", "H"])[0].hessian is None
    np.save("data/set.000/hessian", np.zeros((2, 80)))
    with pytest.raises(ValueError, match=r"hessian\.npy, frame 0: a frame must have 81 numbers"):
        atomistic.read_frames("data", ["O", "H"], hessians=True)
