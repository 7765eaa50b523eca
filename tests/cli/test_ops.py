import re

import pytest

from gradlib import catalogue


def test_the_list_holds_every_op_its_summary_and_its_source_names(gradlib):
    status, out, _ = gradlib("ops")
    blocks = {block.split()[0]: block for block in re.split(r"(?m)^gradlib\.", out)[1:]}
    assert status == 0
    assert list(blocks) == list(catalogue())
    for name, entry in catalogue().items():
        assert entry.summary in blocks[name]
        assert {source.partition(":")[2] for source in entry.covers} <= set(re.split(r"[\s,]+", blocks[name]))


@pytest.mark.parametrize(
    ("name", "ops", "is_gradient"),
    [
        ("GatherV2", ["array.gather"], False),
        ("gatherv2", ["array.gather"], False),
        ("tf.raw_ops.GatherV2", ["array.gather"], False),
        ("tensorflow:GatherV2", ["array.gather"], False),
        ("gradlib.sparse.matmul_dds", ["sparse.matmul_dds"], False),
        ("MatmulDDS", ["compat.matmul_dds", "sparse.matmul_dds"], False),
        ("mindspore:MatrixDiag", ["compat.matrix_diag"], False),
        ("DSDGrad", ["compat.dsd_matmul", "sparse.dsd_matmul"], True),
        ("TabulateFusion", ["tabulate.tabulate_fusion_se_a"], False),
        ("TabulateFusionSeTGradGrad", ["tabulate.tabulate_fusion_se_t"], True),
        ("tabulate_fusion_se_atten_grad", ["tabulate.tabulate_fusion_se_atten"], True),
        ("TileGrad", ["array.tile"], True),
        ("TileGradGrad", ["array.tile"], True),
        ("MirrorPadGrad", ["array.mirror_pad_grad"], False),
        ("MirrorPadGradGrad", ["array.mirror_pad_grad"], True),
    ],
)
def test_looking_up_a_name(gradlib, name, ops, is_gradient):
    status, out, _ = gradlib("ops", name)
    assert status == 0
    assert re.findall(r"(?m)^gradlib\.([\w.]+)\(", out) == ops
    assert ("comes from this op's backward rule" in out) == is_gradient


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("GatherV3", "did you mean .*GatherV2"),
        ("SeAtten", "did you mean .*TabulateFusionSeAtten"),
        ("Softplus2D", "lists them all"),
    ],
)
def test_an_unknown_name_fails_with_advice(refusal, name, advice):
    assert re.search(f"no op is called '{name}'.*{advice}", refusal("ops", name))
