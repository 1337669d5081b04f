"""Force2Vec: embedding and layout by attraction along edges and repulsion from random vertices."""

import math
from typing import Any

import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot, as_sparse
from fusedmm._core.dense import as_count, as_number
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import thread_limit

from .packing import pack_components
from .training import Settings, train

MODELS = ("student_t", "sigmoid", "fr", "linlog", "forceatlas")
FORCE_MODELS = MODELS[2:]  # these take steps of a set length along the force
_LAYOUT_NEGATIVES = 32


def embed(
    A: SciPySparse | Snapshot,
    dim: int = 128,
    *,
    model: str = "student_t",
    epochs: int = 1200,
    batch_size: int = 384,
    negatives: int = 5,
    learning_rate: float = 0.02,
    walk_length: int = 0,
    rng: Any = None,
    progress: bool = False,
    workers: int | None = None,
) -> Array:
    """A vector for each vertex, such that neighbours get similar ones.

    Each vertex is pulled toward its neighbours and pushed from a few random vertices. An epoch
    takes O((nnz + n * negatives) * dim) time. :doc:`embedding` gives each model's forces.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (n, n)
        Vertex ``i`` is pulled toward the columns stored in row ``i``. The values are not used.
    dim : int
        The length of each vector.
    model : {"student_t", "sigmoid", "fr", "linlog", "forceatlas"}
        ``"sigmoid"`` measures similarity by the dot product, and the others by distance.
    epochs : int
        How often each vertex moves.
    batch_size : int
        This many consecutive vertices move at once, and share their negatives.
    negatives : int
        The random vertices that repel each batch.
    learning_rate : float
        For ``"student_t"`` and ``"sigmoid"``. The other models take steps of ``0.999 ** epoch``.
    walk_length : int
        If not 0, a new random walk of this many steps replaces a vertex's neighbours in each epoch.
    rng : int or numpy.random.Generator, optional
        Anything that `numpy.random.default_rng` takes. The same seed gives the same bits.
    progress : bool
        Show a bar on standard error.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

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
    step = as_number(learning_rate, "learning_rate")
    if not 0 < step < math.inf:
        raise ValueError(f"learning_rate is {learning_rate}; expected a positive, finite number")
    is_force_model = _checked_model(model) in FORCE_MODELS
    settings = Settings(
        dim=as_count(dim, "dim", 1),
        model=model,
        epochs=as_count(epochs, "epochs", 0),
        batch_size=as_count(batch_size, "batch_size", 1),
        negatives=as_count(negatives, "negatives", 0),
        walk_length=as_count(walk_length, "walk_length", 0),
        step=1 if is_force_model else step,
        decay=0.999 if is_force_model else 1,
        has_set_steps=is_force_model,
    )
    return train(_square(A, workers), settings, rng, progress, thread_limit(workers))


def layout(
    A: SciPySparse | Snapshot,
    *,
    model: str = "forceatlas",
    epochs: int | None = None,
    rng: Any = None,
    progress: bool = False,
    workers: int | None = None,
) -> Array:
    """A place in the plane for each vertex, for drawing the graph.

    This is `embed` in two dimensions, with more repulsion, and with steps that shrink to almost
    nothing by the last epoch, so that the picture settles. Parts of the graph that no edge joins
    are then set side by side.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (n, n)
        An edge pulls at both its ends, once however often it is stored. The values are not used.
    model : {"forceatlas", "fr", "linlog", "student_t", "sigmoid"}
        The forces. ``"student_t"`` draws communities the tightest.
    epochs : int, optional
        How often each vertex moves. By default 1000.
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
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> fm.layout(sp.csr_array(np.ones((4, 4))), rng=0).shape
    (4, 2)
    """
    count = 1000 if epochs is None else as_count(epochs, "epochs", 0)
    sparse, limit = _square(A, workers), thread_limit(workers)
    vertices = sparse.shape[0]
    # Unless the force models' repulsion grows with the graph, communities collapse to points.
    step, total_repulsion = {"student_t": (1, 16), "sigmoid": (0.5, 0.5)}.get(
        _checked_model(model), (0.5 * math.sqrt(vertices), 32 + vertices / 8)
    )
    settings = Settings(
        dim=2,
        model=model,
        epochs=count,
        batch_size=384,
        negatives=_LAYOUT_NEGATIVES,
        step=step,
        decay=0.005 ** (1 / max(count, 1)),
        has_set_steps=True,
        full_force=1,
        repulsion=total_repulsion / _LAYOUT_NEGATIVES,
    )
    links = scipy.sparse.csr_array(
        (np.ones(sparse.nnz, bool), sparse.indices, sparse.indptr), sparse.shape
    )
    links = links + links.T  # or nothing would hold a vertex that only receives edges
    return pack_components(train(as_sparse(links), settings, rng, progress, limit), links)


def _checked_model(model: object) -> str:
    if not isinstance(model, str) or model not in MODELS:
        raise (ValueError if isinstance(model, str) else TypeError)(
            f"model is {model!r}; expected one of {', '.join(map(repr, MODELS))}"
        )
    return model


def _square(A: object, workers: int | None) -> Sparse:
    sparse = as_sparse(A, thread_limit(workers))
    if sparse.shape[0] != sparse.shape[1]:
        raise ValueError(f"A has shape {sparse.shape}; expected a square matrix")
    sparse.check()
    return sparse
