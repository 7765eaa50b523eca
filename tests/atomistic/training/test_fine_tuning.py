"""What a `model` section means beside a pretrained model."""

import ase
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._training.trainer import job
from gradlib.atomistic._training.trainer.input_file import standardised
from gradlib.atomistic._training.trainer.model_section import ModelSection
from gradlib.atomistic._training.trainer.training_input import TrainingInput
from tests.atomistic.formats.model_files import MODELS
from tests.atomistic.training.jobs import changed, write_system

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("ignore:the frames hold no")]

SIZES = {"rcut": 2.5, "neuron": [2, 4], "axis_neuron": 2, "set_davg_zero": True}
SEL, ATOM_ENER = {"O": 8, "H": 9, "C": 10}, {"O": -40.0, "H": None, "C": -3.0}
SWITCH = {"use_srtab": "table.txt", "sw_rmin": 0.3, "sw_rmax": 0.6, "smin_alpha": 0.1}


def section_for(types):
    """One model, described for any of its types in any order."""
    pairs = [[types.index("C"), types.index("O")]] if {"C", "O"} <= set(types) else []
    descriptor = {"type": "se_e2_a", "sel": [SEL[name] for name in types], "exclude_types": pairs, **SIZES}
    fitting = {"neuron": [3], "resnet_dt": True, "atom_ener": [ATOM_ENER[name] for name in types]}
    return {"type_map": list(types), "descriptor": descriptor, "fitting_net": fitting}


@pytest.fixture(scope="module", autouse=True)
def frames(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("fine_tuning"))
        write_system("data")
        yield atomistic.read_frames("data", ["O", "H"])


@pytest.fixture(scope="module")
def pretrained(frames):
    return atomistic.create(section_for("OHC"), frames, key=jax.random.key(0))


def start(section, pretrained, **changes):
    return ModelSection(TrainingInput(standardised(changed(changed(model=section), **changes))), pretrained)


def alone(model, symbol):
    return model.evaluate(ase.Atoms(symbol)).energy


@hypothesis.given(order=st.permutations("OHC"), count=st.integers(1, 3))
@hypothesis.settings(max_examples=8)
def test_a_section_that_agrees_is_accepted_in_any_order_of_types(pretrained, order, count):
    assert start(section_for(order[:count]), pretrained).input_types == tuple(order[:count])


@pytest.mark.parametrize(
    "name", ["attention.pth", "attention_concat.pth", "expt_dpa4c.pt", "hybrid.pth", "v3_atten_smooth.pb.gz"]
)
def test_the_input_in_a_file_of_deepmd_kit_agrees_with_its_model(name):
    section, model = formats.read_model(MODELS / name)["model_def_script"], atomistic.load(MODELS / name)
    assert start(section, model).input_types == model.type_map


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("descriptor__type", "se_atten"),
        ("descriptor__sel", [9, 8, 10]),
        ("descriptor__rcut_smth", 0.6),
        ("descriptor__exclude_types", []),
        ("descriptor__env_protection", 0.1),
        ("descriptor__set_davg_zero", False),
        ("descriptor__neuron", [1]),
        ("descriptor__precision", "float16"),
        ("descriptor__rcutt", 2.5),
        ("fitting_net__activation_function", "gelu"),
        ("fitting_net__numb_fparam", 1),
        ("fitting_net__atom_ener", [1, 2, 3]),
        ("atom_exclude_types", [1]),
        ("pair_exclude_types", [[0, 1]]),
        ("preset_out_bias", {"energy": [None, 5]}),
        ("use_srtab", "table.txt"),
        ("type_embedding", {}),
        ("type_map", ["O", "N"]),
    ],
)
def test_a_key_that_differs_is_refused_by_name(pretrained, key, value):
    with pytest.raises(ValueError, match=f"^model.{key.replace('__', '.')}"):
        start(section_for("OHC"), pretrained, **{f"model__{key}": value})


def test_a_pair_table_must_be_the_models_own(frames):
    r = np.linspace(0, 2.5, 26)
    np.savetxt("table.txt", np.column_stack([r, *np.outer([1, 2, 3], (2.5 - r) ** 3)]))
    np.savetxt("reversed.txt", np.loadtxt("table.txt")[:, [0, 3, 2, 1]])
    section = {"descriptor": {"type": "se_atten_v2", "sel": 12, **SIZES}, "fitting_net": {"neuron": [3]}, **SWITCH}
    model = atomistic.create(section, frames, key=jax.random.key(0))
    start(section, model, model__type_map=["H", "O"], model__use_srtab="reversed.txt")
    for key, value in ("use_srtab", "reversed.txt"), ("sw_rmin", 0.4), ("srtab_add_bias", False):
        with pytest.raises(ValueError, match=f"^model.{key} = "):
            start(section, model, **{f"model__{key}": value})

    frozen = start(section, model, model__descriptor__trainable_ln=False, model__fitting_net__trainable=[False, True])
    flags = jax.tree.leaves_with_path(frozen.trainable(model))
    names = {jax.tree_util.keystr(path, simple=True, separator=" ") for path, flag in flags if not flag}
    assert names == {"descriptor 0 attention norm_w", "descriptor 0 attention norm_b", "fitting 0 w", "fitting 0 b"}


@pytest.mark.slow
def test_precision_and_atom_ener_are_honoured_and_numbered_types_follow_the_input(pretrained):
    write_system("numbered", type_map="", shifts=(-100, 0))  # its type 0 has -140 eV, and its type 1 has -7 eV
    section = changed(section_for("HO"), fitting_net__atom_ener=[None, -7.5], fitting_net__precision="float32")
    options = TrainingInput(standardised(changed(model=section, training__training_data__systems="numbered", loss={})))
    first = ModelSection(options, pretrained)
    model = first.first_model(job._data(options, first, None)[0].frames, 0)
    assert model.dtype == np.float32 and model.type_map == pretrained.type_map
    assert [alone(model, "O"), alone(model, "C")] == pytest.approx([-7.5, -3], abs=1e-5)
    assert alone(model, "H") == pytest.approx(-140, abs=2)


@pytest.mark.slow
def test_the_models_atom_ener_stays_unless_the_labels_have_another_zero(pretrained, frames):
    assert alone(start({}, pretrained).first_model(frames, 0), "O") == pytest.approx(-40, abs=1e-9)
    write_system("oxygen", type_map="", shifts=(-100, -100))
    with pytest.raises(ValueError, match=r"another zero of energy.* model\.fitting_net\.atom_ener"):
        start({}, pretrained).first_model(atomistic.read_frames("oxygen", ["O"], elements=["O", "O"]), 0)
