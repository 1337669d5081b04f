"""edge_softmax and both attentions against the reference."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from support import (
    BFLOAT16,
    assert_close,
    assert_same_bits,
    awkward_matrix,
    each_float,
    features,
    matrix,
    small_matrix,
)

import fusedmm as fm

pytestmark = pytest.mark.usefixtures("isa")
each_score = pytest.mark.parametrize("score", ["dot", "gat", "gatv2"])

# Heads and their width: every way in which they can fill, share or overrun vectors.
SHAPES = [
    (1, 1),
    (1, 7),
    (1, 32),
    (1, 150),
    (2, 1),
    (2, 2),
    (2, 8),
    (3, 4),
    (3, 8),
    (3, 21),
    (4, 16),
    (5, 3),
    (6, 4),
    (6, 8),
    (8, 8),
    (8, 16),
    (9, 32),
    (10, 2),
    (16, 4),
    (17, 1),
    (18, 8),
    (33, 16),
]


def attention_operands(A, score, heads, width, value_width, dtype=np.float32):
    m, n = A.shape
    shape = (heads,) if score == "gat" else (heads, width)
    Q, K = features(m, *shape, dtype=dtype), features(n, *shape, dtype=dtype, seed=2)
    V = features(n, heads, value_width, dtype=dtype, seed=3)
    return (Q, K, V), {"att": features(heads, width, dtype=dtype)} if score == "gatv2" else {}


def both(score, *operands, **options):
    name = "attention" if score == "dot" else "additive_attention"
    return getattr(fm, name)(*operands, **options), getattr(reference, name)(*operands, **options)


@each_float
@each_score
def test_every_shape_of_heads(score, dtype):
    A = matrix([0, 3, 1, 0, 0, 17, 2, 150, 5, 0], 13)
    for (heads, width), (_, other_width) in zip(SHAPES, SHAPES[::-1], strict=True):
        for value_width in (width, other_width):
            operands, options = attention_operands(A, score, heads, width, value_width, dtype)
            assert_close(*both(score, A, *operands, **options), (heads, width, value_width))


@each_score
@pytest.mark.parametrize("layout", ["csr", "coo", "csc"])
@pytest.mark.parametrize(("heads", "width"), [(1, 5), (1, 40), (3, 4), (8, 16), (11, 2)])
def test_split_rows_with_a_bias(score, layout, heads, width):
    A = awkward_matrix()
    A = A.tocoo() if layout == "coo" else A.asformat(layout)
    operands, options = attention_operands(A, score, heads, width, width)
    for bias in (features(A.nnz), features(A.nnz, heads), features(heads, A.nnz).T):
        assert_close(*both(score, A, *operands, **options, bias=5 * bias))


@each_float
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_edge_softmax(dtype, layout):
    A = awkward_matrix().asformat(layout)
    for shape in [(), (1,), (2,), (3,), (8,), (13,), (16,), (35,)]:
        scores = (features(A.nnz, *shape) * 6).astype(dtype)
        weights = fm.edge_softmax(A, scores)
        assert weights.dtype == dtype
        assert_close(weights, reference.edge_softmax(A, scores), shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("level", [-25, -130, -800, 1e4, -1e4])
@pytest.mark.parametrize("heads", [1, 8])
def test_scores_far_from_zero_keep_their_relative_precision(level, heads, dtype):
    A = awkward_matrix()
    offsets = np.where(reference.edges(A)[0] % 2, level, 0)[:, None]
    scores = (features(A.nnz, heads) * 3 + offsets).astype(dtype)
    wanted = reference.edge_softmax(A, scores)
    np.testing.assert_allclose(fm.edge_softmax(A, scores), wanted, rtol=64 * np.finfo(dtype).eps)
    (Q, K, V), _ = attention_operands(A, "dot", heads, 4, 8, dtype)
    assert_close(*both("dot", A, 0 * Q, K, V, bias=scores))


@pytest.mark.parametrize("heads", [1, 3, 8])
@pytest.mark.parametrize("length", [1, 5, 300, 9000])
def test_scores_that_are_not_finite(length, heads):
    A = matrix([length] * 7, 50)
    scores = features(A.nnz, heads).reshape(7, length, heads)
    scores[0] = -np.inf
    scores[1, :-1] = -np.inf
    scores[2, -1, 0] = np.inf
    scores[3, 0, 0] = np.nan
    scores[4, 1:] = -np.inf
    scores[5] = np.finfo(np.float32).min
    weights = fm.edge_softmax(A, scores.reshape(-1, heads)).reshape(scores.shape)
    assert not weights[0].any()
    assert (weights[1, -1] == 1).all()
    assert np.isnan(weights[2:4, :, 0]).all()
    assert np.isnan(weights).sum() == 2 * length
    assert (weights[4, 0] == 1).all()
    np.testing.assert_allclose(weights[5], 1 / length, rtol=1e-6)

    (Q, K, V), _ = attention_operands(A, "dot", heads, 4, 8)
    assert_close(*both("dot", A, 0 * Q, K, V, bias=scores.reshape(-1, heads)))


def test_rising_scores_along_a_hub():
    A = matrix([20_000], 30)
    (Q, K, V), _ = attention_operands(A, "dot", 2, 8, 8)
    assert_close(*both("dot", A, Q, K, V, bias=np.linspace(-200, 0, A.nnz, dtype=np.float32)))


@each_score
def test_one_head_may_drop_its_axis(score):
    A = small_matrix()
    operands, options = attention_operands(A, score, 1, 6, 9)
    flat = [operand[:, 0] for operand in operands]
    dropped, _ = both(score, A, *flat, **{name: att[0] for name, att in options.items()})
    assert_same_bits(dropped, both(score, A, *operands, **options)[0][:, 0])


@each_score
def test_the_scale_and_the_slope(score):
    A = small_matrix()
    operands, options = attention_operands(A, score, 2, 8, 3)
    for constant in (0, -1.5, 3):
        options["scale" if score == "dot" else "negative_slope"] = constant
        assert_close(*both(score, A, *operands, **options))


@each_score
@pytest.mark.usefixtures("many_cores")
def test_the_bits_do_not_depend_on_the_threads(score):
    A = awkward_matrix()
    operands, options = attention_operands(A, score, 4, 16, 16)
    function = fm.attention if score == "dot" else fm.additive_attention
    one, many = (function(A, *operands, **options, workers=workers) for workers in (1, 5))
    assert_same_bits(many, one)
    scores = features(A.nnz, 40)
    assert_same_bits(fm.edge_softmax(A, scores, workers=5), fm.edge_softmax(A, scores, workers=1))


@pytest.mark.parametrize("score", ["dot", "gatv2"])
def test_no_features_score_zero(score):
    A = small_matrix()
    operands, options = attention_operands(A, score, 2, 0, 3)
    function = fm.attention if score == "dot" else fm.additive_attention
    mean = reference.spmm(A, operands[2], "mean", weighted=False)
    assert_close(function(A, *operands, **options), mean)


@pytest.mark.parametrize(
    ("m", "n", "heads", "width"), [(0, 3, 2, 2), (3, 0, 2, 2), (3, 3, 0, 2), (3, 3, 2, 0)]
)
def test_empty_shapes(m, n, heads, width):
    A = sp.csr_array(np.ones((m, n)))
    Z = fm.attention(A, np.ones((m, heads, 4)), np.ones((n, heads, 4)), np.ones((n, heads, width)))
    np.testing.assert_array_equal(Z, np.zeros((m, heads, width)))
    assert fm.edge_softmax(A, np.ones((A.nnz, heads))).shape == (A.nnz, heads)


def test_dtypes():
    A = small_matrix(np.float64)  # only a mask
    (Q, K, V), options = attention_operands(A, "gatv2", 2, 3, 4)
    bias = features(A.nnz, dtype=np.float64)
    assert fm.attention(A, Q, K, V).dtype == np.float32
    assert fm.attention(A, Q, K, V, bias=bias).dtype == np.float64
    assert fm.attention(A, Q.astype(int), K, V).dtype == np.float64
    assert fm.edge_softmax(A, np.arange(A.nnz)).dtype == np.float64
    halves = [operand.astype(BFLOAT16) for operand in (Q, K, V)]
    ours, wanted = both("gatv2", A, *halves, **options, bias=bias)
    assert ours.dtype == BFLOAT16
    assert_close(ours, wanted)
    with pytest.raises(TypeError, match="bias has dtype complex"):
        fm.attention(A, *halves, bias=bias + 0j)


def test_out():
    A = small_matrix()
    scores = features(A.nnz, 3)
    out = np.empty((3, A.nnz), np.float32).T
    assert fm.edge_softmax(A, scores, out=out) is out
    assert_close(out, reference.edge_softmax(A, scores))
    with pytest.raises(ValueError, match="out overlaps scores"):
        fm.edge_softmax(A, scores, out=scores)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"Q": (10, 3, 4)}, ValueError, r"Q has shape \(10, 3, 4\); expected \(10, 2, d\)"),
        ({"Q": (10, 4)}, ValueError, r"Q has shape \(10, 4\); expected \(10, 2, d\)"),
        ({"K": (13, 2, 5)}, ValueError, r"K has shape \(13, 2, 5\); expected \(13, 2, 4\)"),
        ({"V": (12, 2, 5)}, ValueError, r"V has shape \(12, 2, 5\); expected \(13, d\) or"),
        ({"att": (4,)}, ValueError, r"att has shape \(4,\); expected \(2, 4\)"),
        ({"att": None}, ValueError, r"expected \(10, 2\), .* att is None"),
        ({"bias": (68, 3)}, ValueError, r"bias has shape \(68, 3\); expected \(68,\) or \(68, 2\)"),
        ({"negative_slope": "0.2"}, TypeError, "negative_slope is of type str"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    shapes = {"Q": (10, 2, 4), "K": (13, 2, 4), "V": (13, 2, 5), "att": (2, 4)} | changes
    arguments = {k: np.ones(v) if isinstance(v, tuple) else v for k, v in shapes.items()}
    with pytest.raises(error, match=message):
        fm.additive_attention(small_matrix(), **arguments)
