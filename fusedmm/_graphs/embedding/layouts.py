"""layout: its arguments, and the method that each model takes."""

from typing import Any

import numpy as np

from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot
from fusedmm._core.dense import as_count, check_flag
from fusedmm._core.forks import between_forks
from fusedmm._core.memory import check_fits, sized_by
from fusedmm._graphs.links import components, undirected

from .arguments import checked_generator, checked_model, checked_square, checked_start
from .functions import FORCE_MODELS, MODELS, embed
from .neighbours import STUDENT_T, umap_curve, usual_epochs
from .packing import in_frame_of, pack_components, standardised

LAYOUT_MODELS = ("umap", *MODELS)
_NEIGHBOUR_MODELS = ("umap", "student_t")
_BYTES_PER_VERTEX = 100  # at least, however few the edges


@sized_by("A")
def layout(
    A: SciPySparse | Snapshot,
    *,
    model: str = "forceatlas",
    dim: int = 2,
    epochs: int | None = None,
    weighted: bool | None = None,
    min_dist: float = 0.1,
    spread: float = 1.0,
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
    model : {"forceatlas", "fr", "linlog", "umap", "student_t", "sigmoid"}
        The forces. ``"umap"`` and ``"student_t"`` draw communities apart. ``"umap"`` is for a graph
        of neighbours, such as scanpy's ``connectivities`` or umap-learn's ``graph_``.
    dim : int
        2, or also 3 for ``"umap"`` and ``"student_t"``.
    epochs : int, optional
        How often each vertex moves. By default it follows the graph and the model.
    weighted : bool, optional
        Use the values as the edges' strengths, so that heavy edges become short. They must be
        finite and not negative, and their unit does not matter. By default only ``"umap"``
        uses them.
    min_dist, spread : float
        For ``"umap"``: about how close vertices may come, and the scale of the distances.
    init : array_like of shape (n, dim), or "spectral", optional
        A picture to improve, such as an earlier layout. Each component keeps its centre and size.
        ``"spectral"`` starts from the smoothest eigenvectors of the graph's Laplacian.
    rng : int or numpy.random.Generator, optional
        Anything that `numpy.random.default_rng` takes. The same seed gives the same bits.
    progress : bool
        Show a bar on standard error.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray of float32, shape (n, dim)

    Examples
    --------
    A path is drawn with its vertices in order:

    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> xy = fm.layout(sp.csr_array(np.eye(5, k=1)), rng=0)
    >>> np.linalg.norm(xy - xy[0], axis=1).argsort().tolist()
    [0, 1, 2, 3, 4]
    """
    with between_forks():
        from . import multilevel, pictures  # here, to keep `import fusedmm` light

    count = None if epochs is None else as_count(epochs, "epochs", 0)
    dim = _checked_dim(dim, checked_model(model, LAYOUT_MODELS))
    if model != "umap" and (min_dist, spread) != (0.1, 1.0):
        raise ValueError(f"min_dist or spread is given, but model is {model!r}; expected 'umap'")
    curve = umap_curve(min_dist, spread) if model == "umap" else STUDENT_T
    sparse, generator = checked_square(A, workers), checked_generator(rng)
    check_fits(_BYTES_PER_VERTEX * sparse.shape[0], {"A": sparse})
    start = checked_start(init, (sparse.shape[0], dim))
    weighted = model == "umap" if weighted is None else weighted
    check_flag(weighted, "weighted")
    links = undirected(sparse, weighted)
    initial = None if isinstance(start, str) else start
    if weighted and links.nnz and model != "umap":  # or one light edge would fill the picture
        links.data = (links.data / np.median(links.data)).clip(1e-3, 1e4)
    if initial is not None and count == 0:
        return initial.copy()
    if links.shape[0] == 0:
        return np.zeros((0, dim), np.float32)
    component, margin = components(links), 0.0
    if isinstance(start, str):
        start = multilevel.eigenmap(links, component, dim, generator, workers)
    if model in FORCE_MODELS:
        xy = multilevel.places(links, model, count, start, generator, progress, workers)
    elif model in _NEIGHBOUR_MODELS:
        if start is None and model == "student_t" and dim == 2:  # the spectrum folds a tree up
            start = multilevel.places(links, "forceatlas", None, None, generator, progress, workers)
        count, margin = usual_epochs(len(component)) if count is None else count, 2 * curve.spread
        xy = pictures.by_component(
            links, component, start, dim, curve, count, generator, progress, workers
        )
    else:
        start = None if start is None else standardised(start, generator)
        settings: dict[str, Any] = {"epochs": count, "weighted": weighted, "init": start}
        xy = embed(
            links, 2, model=model, rng=generator, progress=progress, workers=workers, **settings
        )
    if initial is None:
        return pack_components(xy, component, margin)
    return in_frame_of(initial, xy, component)


def _checked_dim(dim: object, model: str) -> int:
    count, known = as_count(dim, "dim", 0), (2, 3) if model in _NEIGHBOUR_MODELS else (2,)
    if count not in known:
        raise ValueError(f"dim is {dim}; expected {' or '.join(map(str, known))} for {model!r}")
    return count
