"""`read_frames` on DeePMD's folders."""

import gzip
import re

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradlib.atomistic import read_frames
from tests.atomistic.training.data import TYPE_MAP, system_arrays, write_system

FIELDS = {"coord": "positions", "force": "forces", "box": "cell"}


def assert_holds(frames, arrays, symbols="HOOH"):
    assert len(frames) == len(arrays["coord"])
    for index, frame in enumerate(frames):
        assert frame.symbols == list(symbols)
        assert frame.types.tolist() == [TYPE_MAP.index(symbol) for symbol in symbols]
        for name, array in arrays.items():
            found = getattr(frame, FIELDS.get(name, name))
            assert found.dtype == np.float64
            np.testing.assert_array_equal(found.ravel(), np.ravel(array[index]))


@pytest.mark.parametrize("form", ["npy", "raw"])
@pytest.mark.parametrize("count", [1, 3, 12])
def test_a_system_is_read_exactly_and_by_symbol(tmp_path, form, count):
    arrays = system_arrays(count)
    frames = read_frames(write_system(tmp_path / "données 1", arrays, form=form), TYPE_MAP)
    assert_holds(frames, arrays)
    assert (frames[0].pbc, frames[0].aparam.shape, frames[0].virial.shape) == ((True,) * 3, (4, 2), (3, 3))


def test_arrays_may_be_float32_or_not_flat_or_a_single_frame(tmp_path):
    arrays = {name: array.astype("float32") for name, array in system_arrays().items()}
    shaped = {name: arrays[name].reshape(3, -1, 3) for name in ("coord", "force", "box")}
    write_system(tmp_path / "a", arrays | shaped | {"energy": arrays["energy"][:, None]})
    assert_holds(read_frames(tmp_path / "a", TYPE_MAP), arrays)
    write_system(tmp_path / "b", {name: array[0] for name, array in arrays.items()})
    assert_holds(read_frames(tmp_path / "b", TYPE_MAP), {name: array[:1] for name, array in arrays.items()})


def test_a_tree_of_systems_of_different_sizes_and_maps(tmp_path):
    first, second, cluster = system_arrays(2), system_arrays(1, seed=1), system_arrays(2, atoms=3)
    write_system(tmp_path / "a", second, subfolder="set.001")
    write_system(tmp_path / "a", first)
    folder = write_system(tmp_path / "b" / "deep", cluster | {"box": None}, types="1\n2\n2\n", type_map="Zr O H")
    (folder / "nopbc").touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    frames = read_frames(tmp_path, TYPE_MAP)
    assert_holds(frames[:2], first)
    assert_holds(frames[2:3], second)
    assert_holds(frames[3:], cluster | {"box": np.zeros((2, 9))}, "OHH")
    assert frames[4].pbc == (False,) * 3
    assert frames[4].origin == f"{folder / 'set.000'}, frame 1"
    assert len(read_frames([folder, str(tmp_path / "a")], TYPE_MAP)) == 5


def test_mixed_types_lose_their_virtual_atoms(tmp_path):
    arrays = system_arrays(2) | {"real_atom_types": np.array([[1, 1, 0, 0], [0, -1, 1, -1]])}
    arrays["force"][1, 3:6] = np.nan
    frames = read_frames(write_system(tmp_path, arrays, types="0 0 0 0"), TYPE_MAP)
    assert [frame.symbols for frame in frames] == [list("OOHH"), list("HO")]
    np.testing.assert_array_equal(frames[1].forces, arrays["force"][1].reshape(4, 3)[[0, 2]])
    np.testing.assert_array_equal(frames[1].aparam, arrays["aparam"][1].reshape(4, 2)[[0, 2]])


def test_a_set_without_its_own_types_is_refused_in_a_mixed_system(tmp_path):
    write_system(tmp_path, system_arrays(1) | {"real_atom_types": np.array([[1, 1, 0, 0]])})
    write_system(tmp_path, system_arrays(1), subfolder="set.001")
    with pytest.raises(ValueError, match="only some of its sets have real_atom_types"):
        read_frames(tmp_path, TYPE_MAP)


@pytest.mark.parametrize("name", ["aparam", "fparam", "force", "box", "virial", "energy"])
@pytest.mark.parametrize("shape", [(1, -1), (-1,)])
def test_one_row_is_cut_up_by_the_frames(tmp_path, name, shape):
    arrays = system_arrays()
    assert_holds(read_frames(write_system(tmp_path, arrays | {name: arrays[name].reshape(shape)}), TYPE_MAP), arrays)


def test_systems_anywhere_in_an_hdf5_file(tmp_path):
    first, second = system_arrays(2), system_arrays(1, seed=1)
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        for group, arrays, names in ("b/deep", second, ["H", "O"]), ("a", first, np.array([b"H", b"O"])):
            file[f"{group}/type.raw"], file[f"{group}/type_map.raw"] = [0, 1, 1, 0], names
            for name, array in arrays.items():
                file[f"{group}/set.000/{name}.npy"] = array
        file["b/loop"] = file["b"]
    frames = read_frames(path, TYPE_MAP)
    assert_holds(frames[:2], first)
    assert_holds(frames[2:], second)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"data\.h5 cannot be read.*truncated"):
        read_frames(path, TYPE_MAP)


def test_types_without_names_are_never_matched_by_position(tmp_path):
    arrays = system_arrays()
    write_system(tmp_path, arrays, type_map=None)
    with pytest.raises(ValueError, match=r"no type_map\.raw.*elements="):
        read_frames(tmp_path, TYPE_MAP)
    assert_holds(read_frames(tmp_path, TYPE_MAP, elements=["H", "O"]), arrays)


SAVED_AS = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "blank lines": lambda text: text.replace(b"\n", b"\n\n") + b" \n",
    "no last newline": bytes.rstrip,
    "tabs": lambda text: text.replace(b" ", b"\t"),
    "lower case": bytes.lower,
    "Fortran's exponents": lambda text: text.replace(b"e+", b"D+").replace(b"e-", b"d-"),
    "typeset minus": lambda text: text.replace(b"-", "−".encode()),
    "upper case": bytes.upper,
    "header": lambda text: b"# from a script\n" + text,
    "gzip": gzip.compress,
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_text_as_people_save_it(tmp_path, way):
    arrays = system_arrays()
    for file in list(write_system(tmp_path, arrays, form="raw").iterdir()):
        file.write_bytes(SAVED_AS[way](file.read_bytes()))
        file.rename(file.with_suffix({"gzip": ".raw.gz", "upper case": ".RAW"}.get(way, ".raw")))
    assert_holds(read_frames(tmp_path, TYPE_MAP), arrays)


def spoiled(name, index, value):
    array = system_arrays()[name]
    array[index] = value
    return {name: array}


@pytest.mark.parametrize("form", ["npy", "raw"])
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"force": None}, {}, r"no force\.npy or force\.raw, which frame 0"),
        ({"energy": None}, {}, r"no energy\.npy"),
        ({"box": None}, {}, r"no box\.npy.*nopbc"),
        (spoiled("force", (2, 5), np.nan), {}, r"frame 2: forces must be finite.*nan"),
        (spoiled("energy", 1, np.inf), {}, r"frame 1: energy must be finite"),
        (spoiled("virial", (1, 0), np.nan), {}, "frame 1: virial must be finite"),
        (spoiled("box", 1, 0), {}, r"frame 1: .*independent"),
        ({"energy": np.zeros(2)}, {}, r"energy\....?: the file has 2 frames, but the coordinates have 3"),
        ({"force": np.zeros((4, 9))}, {}, r"force\....?, frame 0: a frame must have 12 numbers.* but has 9"),
        ({"virial": np.zeros((3, 6))}, {}, r"virial\....?, frame 0: a frame must have 9 numbers"),
        ({"aparam": np.zeros((3, 6))}, {}, r"aparam\....?, frame 0: a frame must have a multiple of 4"),
        ({}, {"types": "0 1 1"}, r"coord\....?, frame 0: .* as type\.raw has 3 atoms"),
        ({}, {"types": "1 2 2 1"}, r"type\.raw: there is no type 2"),
        ({}, {"types": "0 1 0.5 0"}, r"type\.raw: there is no type 0\.5"),
        ({}, {"types": "0 1 -1 0"}, r"type\.raw: there is no type -1"),
        ({}, {"types": "H O O H"}, r"type\.raw is damaged: .*'H'"),
        ({}, {"type_map": ""}, r"type_map\.raw is empty"),
        ({}, {"types": None}, r"has no type\.raw"),
        ({}, {"type_map": "H S"}, r"frame 0: the element 'S' is not in type_map"),
    ],
)
def test_bad_data_is_refused_by_file_and_frame(tmp_path, form, changes, options, message):
    write_system(tmp_path, system_arrays() | changes, form=form, **options)
    with pytest.raises(ValueError, match=re.escape(str(tmp_path)) + ".*" + message):
        read_frames(tmp_path, TYPE_MAP)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros((3, 3, 4)), "must be flat or have shape"), (np.array([{}]), "damaged"), (np.array(["1"]), "real")],
)
def test_arrays_that_are_not_what_they_should_be(tmp_path, array, message):
    with pytest.raises(ValueError, match=rf"force\.npy.*{message}"):
        read_frames(write_system(tmp_path, system_arrays() | {"force": array}), TYPE_MAP)


def test_a_decimal_comma_is_refused_with_its_row(tmp_path):
    write_system(tmp_path, system_arrays(), form="raw")
    (tmp_path / "energy.raw").write_text("-1.5\n\n-2,5\n-3.5\n")
    with pytest.raises(ValueError, match=r"energy\.raw is damaged: .*'-2,5'.* row 1"):
        read_frames(tmp_path, TYPE_MAP)


def test_paths_that_hold_no_system(tmp_path):
    with pytest.raises(ValueError, match="holds no DeePMD system"):
        read_frames(tmp_path, TYPE_MAP)
    with pytest.raises(FileNotFoundError):
        read_frames(tmp_path / "absent", TYPE_MAP)
    write_system(tmp_path, system_arrays())
    with pytest.raises(ValueError, match="give the folder"):
        read_frames(tmp_path / "set.000" / "coord.npy", TYPE_MAP)


@given(name=st.sampled_from(sorted(system_arrays())), kept=st.floats(0, 0.999))
def test_a_truncated_array_is_refused_by_name(tmp_path_factory, name, kept):
    folder = write_system(tmp_path_factory.mktemp("cut"), system_arrays())
    file = folder / "set.000" / f"{name}.npy"
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(ValueError, match=rf"{name}\.npy is damaged"):
        read_frames(folder, TYPE_MAP)


def test_the_water_data(shared):
    folder = shared / "deepmd" / "data" / "water"
    frames = read_frames(folder, ["H", "O"])
    assert [frame.energy for frame in frames] == np.load(folder / "set.000" / "energy.npy").tolist()
    np.testing.assert_array_equal(frames[99].types, 1 - np.loadtxt(folder / "type.raw"))
