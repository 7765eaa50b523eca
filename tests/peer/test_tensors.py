"""Training on polarisabilities beside DeePMD-kit's own loss, and the saved models in DeePMD-kit."""

import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import formats
from tests.atomistic.tensors import POLAR_JOB, assert_close, loaded, reference, write_tensor_system
from tests.atomistic.training.jobs import changed

pytest.importorskip("deepmd", reason="DeePMD-kit is not installed; these tests run in an environment of their own")
pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning", "ignore:a TensorFlow graph converted"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_deepmd(path, positions, types, cell, **parameters):
    from deepmd.infer import DeepEval

    return DeepEval(path).eval(positions[None], cell[None], types, atomic=True, **parameters)[0]


@pytest.mark.parametrize(
    "name", ["tensor_dipole.pth", "tensor_polar.pth", "v3_tensor_polar.pb.gz", "v3_tensor_dipole.dp.gz"]
)
def test_deepmd_kit_opens_a_saved_model(name):
    loaded(name).save("model.dp")
    inputs, expected = reference(name)
    assert_close(in_deepmd("model.dp", **inputs).reshape(expected.shape), expected, 1e-11)


def test_ten_steps_end_where_deepmd_kits_do_and_it_opens_the_result():
    import torch
    from deepmd.pt.loss import TensorLoss
    from deepmd.pt.model.model import BaseModel

    arrays, types = write_tensor_system("data", polarizability=(9,), atom_polarizability=(5, 9), atom_weight=(5,))
    entries = changed(POLAR_JOB, model__atom_exclude_types=[0], model__fitting_net__fit_diag=False)
    entries, rows = changed(entries, training__disp_freq=1, training__save_freq=0), []
    model = atomistic.train(entries, "model.dp", report=rows.append)

    peer = BaseModel.deserialize(formats.read_model("model.ckpt-0.dp")["model"])
    stepper = torch.optim.Adam(value for name, value in peer.named_parameters() if "compress" not in name)
    labels = {name: torch.tensor(array.reshape(2, -1)) for name, array in arrays.items()}
    inputs = {"coord": labels["coord"], "box": labels["box"], "atype": torch.tensor(np.tile(types, (2, 1)))}
    labels |= {f"find_{name}": 1.0 for name in arrays}
    measure = TensorLoss("polar", 9, "polarizability", **entries["loss"])
    for row in rows:
        stepper.param_groups[0]["lr"] = row["lr"]
        _, value, shown = measure(inputs, peer, labels, 5)
        theirs = [value.item() ** 0.5, shown["rmse_local_polar"].item(), shown["rmse_global_polar"].item()]
        assert [row[f"rmse{term}_trn"] for term in ("", "_lc", "_gl")] == pytest.approx(theirs, rel=1e-4)
        stepper.zero_grad()
        value.backward()
        stepper.step()
    assert len(rows) == 11 and rows[-1]["rmse_trn"] < rows[0]["rmse_trn"]

    structure = arrays["coord"][0], types, arrays["box"][0]
    assert_close(in_deepmd("model.dp", *structure).reshape(5, 3, 3), model.evaluate(*structure).atomic, 1e-7)
