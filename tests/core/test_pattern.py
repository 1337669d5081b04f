import dataclasses
import pickle

import pytest
from support import assert_same_bits, operands, small_matrix

import fusedmm as fm

NAMES = ("sub", "norm", "tanh", "mul_vec", "mean")


def test_names_and_members_make_the_same_pattern():
    by_member = fm.Pattern(fm.VOp.SUB, fm.ROp.NORM, fm.SOp.TANH, fm.MOp.MUL_VEC, aop=fm.AOp.MEAN)
    assert by_member == fm.Pattern(*NAMES)
    assert hash(by_member) == hash(fm.Pattern(*NAMES))
    assert fm.Pattern(*NAMES).sop is fm.SOp.TANH
    assert dataclasses.replace(by_member, aop="max") == fm.Pattern(*NAMES[:4], "max")


def test_a_pattern_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        fm.Pattern(*NAMES).vop = fm.VOp.ADD


def test_a_pattern_pickles_by_public_names():
    stored = pickle.dumps(fm.Pattern(*NAMES))
    assert b"_pattern" not in stored
    assert pickle.loads(stored) == fm.Pattern(*NAMES)


@pytest.mark.parametrize(
    ("stages", "error", "message"),
    [
        (("minus", *NAMES[1:]), ValueError, "vop is 'minus'; expected one of 'row', 'col'"),
        (("sub", fm.AOp.SUM, *NAMES[2:]), TypeError, "rop is <AOp.SUM"),
        ((*NAMES[:4], 0), TypeError, "aop is 0"),
        ((*NAMES[:3], "none", "sum"), ValueError, "mop is 'none'.* rop 'norm' gives a number"),
    ],
)
def test_bad_stages(stages, error, message):
    with pytest.raises(error, match=message):
        fm.Pattern(*stages)


def test_x_may_be_none_only_if_no_stage_reads_it():
    A = small_matrix()
    X, Y = operands(A, 3)
    assert_same_bits(fm.fusedmm(A, None, Y, "gcn"), fm.spmm(A, Y))
    norms = fm.Pattern("col", "norm", "exp", "add_vec", "max")
    assert_same_bits(fm.fusedmm(A, None, Y, norms), fm.fusedmm(A, X, Y, norms))
    with pytest.raises(TypeError, match="X is None"):
        fm.fusedmm(A, None, Y, fm.Pattern("col", "dot", "exp", "add_vec", "max"))
