"""embed and layout: their arguments, and the method that each model takes."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot, as_sparse
from fusedmm._core.dense import as_count, as_dense, as_number, check_flag
from fusedmm._core.forks import between_forks
from fusedmm._core.memory import check_fits, sized_by
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import thread_limit
from fusedmm._graphs.links import Links, undirected

from .packing import in_frame_of, pack_components, standardised
from .spectral import spectral_vectors
from .training import Settings, train

MODELS = ("student_t", "sigmoid", "fr", "linlog", "forceatlas")  # those with forces
EMBEDDING_MODELS = ("spectral", *MODELS)
FORCE_MODELS = MODELS[2:]  # in `embed`, these take steps of a set length along the force
_LAYOUT_NEGATIVES = 32
_LAYOUT_BYTES_PER_VERTEX = 100  # at least, however few the edges
TRAINING_DEFAULTS = {
    "epochs": 1200,
    "batch_size": 384,
    "negatives": 5,
    "learning_rate": 0.02,
    "walk_length": 0,
}
# A step under student_t takes a vertex up to 2 * learning_rate * degree of the way to its
# neighbours. Past 1, a hub overshoots them, and ends far from all. Counting at most this many
# neighbours keeps the default rate's step under a quarter.
_MOST_PULL = 6


@sized_by("A", "dim", "negatives", "walk_length")
def embed(
    A: SciPySparse | Snapshot,
    dim: int = 128,
    *,
    model: str | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    negatives: int | None = None,
    learning_rate: float | None = None,
    walk_length: int | None = None,
    weighted: bool | None = None,
    init: Any = None,
    rng: Any = None,
    progress: bool = False,
    workers: int | None = None,
) -> Array:
    """Compute a vector for each vertex, such that neighbours get similar ones.

    The default model, ``"spectral"``, is the fastest, and on most graphs the best. It factorises a
    matrix, in O(nnz * dim + n * dim ** 2) time. The other models train: each vertex is pulled
    toward its neighbours and pushed from a few random vertices, in O((nnz + n * negatives) * dim)
    time an epoch. :doc:`embedding` describes them all.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (n, n)
        Vertex ``i`` is pulled toward the columns stored in row ``i``.
        ``"spectral"`` takes each edge in both directions.
    dim : int
        The length of each vector.
    model : {"spectral", "student_t", "sigmoid", "fr", "linlog", "forceatlas"}, optional
        By default ``"spectral"``, or ``"student_t"`` if `init` or a training setting is given.
        ``"sigmoid"`` measures similarity by the dot product, and the others by distance. Under
        ``"spectral"`` the two agree.
    epochs : int, default 1200
        How often each vertex moves. This and the next four are the training settings, which
        ``"spectral"`` refuses.
    batch_size : int, default 384
        This many consecutive vertices move at once, and share their negatives.
    negatives : int, default 5
        The random vertices that repel each batch.
    learning_rate : float, default 0.02
        For ``"student_t"`` and ``"sigmoid"``. The other models take steps of ``0.999 ** epoch``.
    walk_length : int, optional
        A new random walk of this many steps replaces a vertex's neighbours in each epoch. By
        default the neighbours pull, under ``"student_t"`` together no harder than six of them.
        With 0, each of them pulls in full, as in Force2Vec.
    weighted : bool, optional
        Use the values as the edges' strengths. They must be finite and not negative, and their
        unit does not matter. By default only ``"spectral"`` uses them.
    init : array_like of shape (n, dim), or "spectral", optional
        The vectors to start from, in place of random ones. ``"spectral"`` as a model smooths them
        over the graph.
    rng : int or numpy.random.Generator, optional
        Anything that `numpy.random.default_rng` takes. The same seed gives the same bits.
    progress : bool
        Show a bar on standard error.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.
        The dense products of ``"spectral"`` run on NumPy's BLAS, which has a limit of its own.

    Returns
    -------
    ndarray of float32, shape (n, dim)

    See Also
    --------
    layout : Two dimensions, with settings made for drawing.
    read_graph : `A` from a file.

    Examples
    --------
    Two cliques end up apart:

    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> Z = fm.embed(sp.block_diag([np.ones((5, 5))] * 2), 16, rng=0)
    >>> bool(np.linalg.norm(Z[0] - Z[1]) < np.linalg.norm(Z[0] - Z[9]))
    True
    """
    training = {
        "epochs": epochs,
        "batch_size": batch_size,
        "negatives": negatives,
        "learning_rate": learning_rate,
        "walk_length": walk_length,
    }
    model = embedding_model(model, init, training)
    settings = _embedding_settings(dim, model, training)
    is_spectral = model == "spectral"
    sparse, generator = _square(A, workers), _generator(rng)
    check_fits(4 * sparse.shape[0] * settings.dim, {"A": sparse, "dim": dim})
    check_fits(4 * settings.negatives * settings.dim, {"negatives": negatives, "dim": dim})
    uses_weights = is_spectral if weighted is None else weighted
    check_flag(uses_weights, "weighted")
    start = _checked_start(init, (sparse.shape[0], settings.dim))
    if is_spectral or isinstance(start, str):
        initial = None if isinstance(start, str) else start
        links = undirected(sparse, uses_weights)
        start = spectral_vectors(links, settings.dim, initial, generator, progress, workers)
        if is_spectral:
            return start
    return train(sparse, uses_weights, start, settings, generator, progress, thread_limit(workers))


@sized_by("A")
def layout(
    A: SciPySparse | Snapshot,
    *,
    model: str = "forceatlas",
    epochs: int | None = None,
    weighted: bool = False,
    init: Any = None,
    rng: Any = None,
    progress: bool = False,
    workers: int | None = None,
) -> Array:
    """Place each vertex in the plane, for drawing the graph.

    Edges pull, and all vertices push each other away. A coarse version of the graph is placed
    first, and then ever finer ones, so that meshes and trees unfold. Parts of the graph that no
    edge joins are set side by side. The time is O(nnz + n log n).

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (n, n)
        An edge pulls at both its ends, once however often it is stored.
    model : {"forceatlas", "fr", "linlog", "student_t", "sigmoid"}
        The forces. ``"student_t"`` draws communities the tightest.
    epochs : int, optional
        How often each vertex moves. By default it follows the graph and the model.
    weighted : bool
        Use the values as the edges' strengths, so that heavy edges become short. They must be
        finite and not negative, and their unit does not matter.
    init : array_like of shape (n, 2), or "spectral", optional
        A picture to improve, such as an earlier layout. Each component keeps its centre and size.
        ``"spectral"`` starts from the two smoothest eigenvectors of the graph's Laplacian.
    rng : int or numpy.random.Generator, optional
        Anything that `numpy.random.default_rng` takes. The same seed gives the same bits.
    progress : bool
        Show a bar on standard error.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray of float32, shape (n, 2)

    Examples
    --------
    A path is drawn with its vertices in order:

    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> xy = fm.layout(sp.csr_array(np.eye(5, k=1)), rng=0)
    >>> np.linalg.norm(xy - xy[0], axis=1).argsort().tolist()
    [0, 1, 2, 3, 4]
    """
    with between_forks():
        from . import multilevel  # here, to keep `import fusedmm` light

    count = None if epochs is None else as_count(epochs, "epochs", 0)
    _checked_model(model, MODELS)
    sparse, generator = _square(A, workers), _generator(rng)
    check_fits(_LAYOUT_BYTES_PER_VERTEX * sparse.shape[0], {"A": sparse})
    start = _checked_start(init, (sparse.shape[0], 2))
    check_flag(weighted, "weighted")
    links = undirected(sparse, weighted)
    initial = None if isinstance(start, str) else start
    if weighted and links.nnz:  # or one light edge would fill the picture
        links.data = (links.data / np.median(links.data)).clip(1e-3, 1e4)
    if initial is not None and (count == 0 or len(initial) == 0):
        return initial.copy()
    if isinstance(start, str):
        start = multilevel.eigenmap(links, generator, workers)
    if model in FORCE_MODELS:
        xy = multilevel.places(links, model, count, start, generator, progress, workers)
    else:
        if start is None and model == "student_t":  # its few negatives would not unfold a mesh
            start = multilevel.places(links, "forceatlas", None, None, generator, progress, workers)
        if start is not None and initial is None:
            start = pack_components(start, links)  # here, components repel each other
        xy = _sampled_places(links, weighted, model, count, start, generator, progress, workers)
    return pack_components(xy, links) if initial is None else in_frame_of(initial, xy, links)


def embedding_model(model: object, init: object, training: Mapping[str, object]) -> str:
    """Return the model that `embed` uses. In `training`, a setting that is not given is None."""
    names = [name for name in TRAINING_DEFAULTS if training[name] is not None]
    if model is None:
        return "student_t" if names or init is not None else "spectral"
    model = _checked_model(model, EMBEDDING_MODELS)
    if model == "spectral" and names:
        raise ValueError(
            f"{names[0]} is {training[names[0]]}, but the model 'spectral' does not train; "
            f"expected no {names[0]}, or another model"
        )
    return model


def _embedding_settings(dim: int, model: str, training: Mapping[str, object]) -> Settings:
    """Check the training settings, and fill in those that are None."""
    chosen = {name: value for name, value in training.items() if value is not None}
    values = TRAINING_DEFAULTS | chosen
    step = as_number(values["learning_rate"], "learning_rate")
    if not 0 < step < math.inf:
        raise ValueError(f"learning_rate is {step}; expected a positive, finite number")
    is_force_model = model in FORCE_MODELS
    return Settings(
        dim=as_count(dim, "dim", 1),
        model=model,
        epochs=as_count(values["epochs"], "epochs", 0),
        batch_size=as_count(values["batch_size"], "batch_size", 1),
        negatives=as_count(values["negatives"], "negatives", 0),
        walk_length=as_count(values["walk_length"], "walk_length", 0),
        most_pull=_MOST_PULL if model == "student_t" and "walk_length" not in chosen else None,
        step=1 if is_force_model else step,
        decay=0.999 if is_force_model else 1,
        has_set_steps=is_force_model,
    )


def _sampled_places(
    links: Links,
    weighted: bool,
    model: str,
    epochs: int | None,
    start: Array | None,
    generator: np.random.Generator,
    progress: bool,
    workers: int | None,
) -> Array:
    """Train as `embed` does in two dimensions, with more repulsion and shrinking steps."""
    epochs = 1000 if epochs is None else epochs
    step, total_repulsion = (1, 16) if model == "student_t" else (0.5, 0.5)
    settings = Settings(
        dim=2,
        model=model,
        epochs=epochs,
        batch_size=384,
        negatives=_LAYOUT_NEGATIVES,
        step=step,
        decay=0.005 ** (1 / max(epochs, 1)),
        has_set_steps=True,
        full_force=1,
        repulsion=total_repulsion / _LAYOUT_NEGATIVES,
    )
    if start is not None:
        size = math.sqrt(len(start)) / 6 if model == "student_t" else 1  # about where it settles
        start = standardised(start, generator) * size
    limit = thread_limit(workers)
    return train(as_sparse(links), weighted, start, settings, generator, progress, limit)


def _checked_model(model: object, known: tuple[str, ...]) -> str:
    if not isinstance(model, str) or model not in known:
        raise (ValueError if isinstance(model, str) else TypeError)(
            f"model is {model!r}; expected one of {', '.join(map(repr, known))}"
        )
    return model


def _checked_start(init: object, shape: tuple[int, int]) -> Array | Literal["spectral"] | None:
    """Check `init`, and return it as a float32 array, "spectral" or None."""
    if init is None:
        return None
    if isinstance(init, str):
        if init != "spectral":
            raise ValueError(f"init is {init!r}; expected 'spectral' or an array")
        return "spectral"
    array = as_dense(init, "init")
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise TypeError(f"init has dtype {array.dtype}; expected real numbers")
    if array.shape != shape:
        raise ValueError(f"init has shape {array.shape}; expected {shape}")
    with np.errstate(over="ignore"):
        start = array.astype(np.float32, copy=False)
    if not np.isfinite(start).all():
        wrong = array[~np.isfinite(start)][0]
        raise ValueError(f"init holds {wrong}; expected numbers that are finite in float32")
    return start


def _generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng is {rng!r}; expected a seed from 0 up, or a Generator") from None


def _square(A: object, workers: int | None) -> Sparse:
    sparse = as_sparse(A, thread_limit(workers))
    if sparse.shape[0] != sparse.shape[1]:
        raise ValueError(f"A has shape {sparse.shape}; expected a square matrix")
    sparse.check()
    return sparse
