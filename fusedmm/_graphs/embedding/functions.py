"""embed: its arguments, and the method that each model takes."""

import math
from collections.abc import Mapping
from typing import Any

from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot
from fusedmm._core.dense import as_count, as_number, check_flag
from fusedmm._core.memory import check_fits, sized_by
from fusedmm._core.threads import thread_limit
from fusedmm._graphs.links import undirected

from .arguments import checked_generator, checked_model, checked_square, checked_start
from .spectral import spectral_vectors
from .training import Settings, train

MODELS = ("student_t", "sigmoid", "fr", "linlog", "forceatlas")  # those with forces
EMBEDDING_MODELS = ("spectral", *MODELS)
FORCE_MODELS = MODELS[2:]  # in `embed`, these take steps of a set length along the force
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
    >>> Z = fm.embed(sp.block_diag([sp.csr_array(np.ones((5, 5)))] * 2), 16, rng=0)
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
    sparse, generator = checked_square(A, workers), checked_generator(rng)
    check_fits(4 * sparse.shape[0] * settings.dim, {"A": sparse, "dim": dim})
    check_fits(4 * settings.negatives * settings.dim, {"negatives": negatives, "dim": dim})
    uses_weights = is_spectral if weighted is None else weighted
    check_flag(uses_weights, "weighted")
    start = checked_start(init, (sparse.shape[0], settings.dim))
    if is_spectral or isinstance(start, str):
        initial = None if isinstance(start, str) else start
        links = undirected(sparse, uses_weights)
        start = spectral_vectors(links, settings.dim, initial, generator, progress, workers)
        if is_spectral:
            return start
    return train(sparse, uses_weights, start, settings, generator, progress, thread_limit(workers))


def embedding_model(model: object, init: object, training: Mapping[str, object]) -> str:
    """Return the model that `embed` uses. In `training`, a setting that is not given is None."""
    names = [name for name in TRAINING_DEFAULTS if training[name] is not None]
    if model is None:
        return "student_t" if names or init is not None else "spectral"
    model = checked_model(model, EMBEDDING_MODELS)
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
