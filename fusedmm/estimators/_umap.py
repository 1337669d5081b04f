"""The estimator UMAP."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fusedmm._core.aliases import Array
from fusedmm._core.dense import as_count
from fusedmm._core.memory import check_fits
from fusedmm._graphs.embedding import neighbours
from fusedmm._graphs.embedding.pictures import continued_picture, new_picture

from ._base import Transformer
from ._fuzzy import fuzzy_union, memberships
from ._neighbours import Neighbours, nearest
from ._pools import one_thread

_METRICS = ("euclidean", "cosine", "precomputed")
_INITS = ("spectral", "random", "pca")
_PLACING_EPOCHS = 100


class UMAP(Transformer):
    """Place points in a few dimensions, such that near ones stay near.

    This is the method of McInnes, Healy and Melville (2018). The arguments have the names and the
    meanings of umap-learn's.

    Parameters
    ----------
    n_neighbors : int
        The size of each point's neighbourhood, the point included. More show more of the whole.
    n_components : int
        The dimensions of the result.
    metric : {"euclidean", "cosine", "precomputed"}
        With ``"precomputed"``, the input holds distances: all of them in a dense matrix, or each
        point's nearest in a sparse one, as `~sklearn.neighbors.KNeighborsTransformer` gives.
    min_dist : float
        About how close points may come in the result. It is from 0 to `spread`.
    spread : float
        The scale of the result's distances.
    n_epochs : int, optional
        How often each point moves. By default 500, or 300 for over 50,000 points.
    init : {"spectral", "random", "pca"} or array_like of shape (points, n_components)
        Where the points start.
    random_state : int, Generator or RandomState, optional
        The same seed gives the same bits on any number of threads, at full speed.
    n_jobs : int, optional
        The most threads to use. By default, the OpenMP limit.
    verbose : bool
        Show a bar on standard error.

    Attributes
    ----------
    embedding_ : ndarray of float32, shape (points, n_components)
        The places of the points that it was fitted on.
    graph_ : csr_array of float32, shape (points, points)
        The symmetric strengths of the edges between neighbours, from 0 to 1.

    See Also
    --------
    fusedmm.layout : With ``model="umap"``, the same picture of a graph that you already have.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from fusedmm.estimators import UMAP
    >>> UMAP(random_state=0).fit_transform(load_digits().data).shape
    (1797, 2)
    """

    def __init__(
        self,
        n_neighbors: int = 15,
        n_components: int = 2,
        metric: str = "euclidean",
        *,
        min_dist: float = 0.1,
        spread: float = 1.0,
        n_epochs: int | None = None,
        init: Any = "spectral",
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.metric = metric
        self.min_dist = min_dist
        self.spread = spread
        self.n_epochs = n_epochs
        self.init = init
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: object = None) -> "UMAP":
        """Place the points, and keep a copy of them for `transform`.

        Parameters
        ----------
        X : array_like or sparse matrix, shape (points, features) or (points, points)
        y : None
            Is ignored, so this is never umap-learn's supervised method.

        Returns
        -------
        UMAP
            The estimator itself.
        """
        count, dim = as_count(self.n_neighbors, "n_neighbors", 2), self.n_components
        dim, generator = as_count(dim, "n_components", 1), self._generator()
        curve, X = neighbours.umap_curve(self.min_dist, self.spread), self._checked(X, True)
        total = X.shape[0]
        if count > total:
            raise ValueError(
                f"n_neighbors is {count}, but X has only {total} sample(s); expected at most as "
                "many neighbours as points"
            )
        check_fits(
            total * (40 * count + 16 * dim), {"X": X, "n_neighbors": count, "n_components": dim}
        )
        epochs = neighbours.usual_epochs(total) if self.n_epochs is None else self.n_epochs
        epochs, start = as_count(epochs, "n_epochs", 0), self._start(X, dim, generator)
        found = self._nearest(X, None, count - 1)
        graph = fuzzy_union(memberships(found, total, count, is_training=True))
        settings = curve, epochs, generator, bool(self.verbose), self._workers()
        if start is None:
            self.embedding_ = new_picture(graph, None, dim, *settings)
        else:
            self.embedding_ = continued_picture(graph, start, *settings)
        self.graph_ = graph
        self._points = None if self.metric == "precomputed" else X.copy()
        return self

    def fit_transform(self, X: Any, y: object = None) -> Array:
        """Fit, and return a copy of `embedding_`.

        Parameters
        ----------
        X, y
            As for `fit`.

        Returns
        -------
        ndarray of float32, shape (points, n_components)
        """
        embedding: Array = self.fit(X).embedding_.copy()
        return embedding

    def transform(self, X: Any) -> Array:
        """Place new points among the fitted ones, which do not move.

        A point that equals a fitted one gets its place.

        Parameters
        ----------
        X : array_like or sparse matrix, shape (new points, features) or (new points, points)

        Returns
        -------
        ndarray of float32, shape (new points, n_components)
        """
        check_is_fitted(self)
        X, fixed = self._checked(X, False), self.embedding_
        if self._points is not None and _are_equal(X, self._points):
            copy: Array = fixed.copy()
            return copy
        count = min(as_count(self.n_neighbors, "n_neighbors", 2), len(fixed))
        found = self._nearest(self._points, X, count)
        links = memberships(found, len(fixed), count, is_training=False)
        totals = links.sum(axis=1)[:, None]
        # SciPy's sum of a row does not depend on where the row stands.
        start = links @ fixed / np.where(totals, totals, 1)
        curve = neighbours.umap_curve(self.min_dist, self.spread)
        places = neighbours.placed_among(fixed, links, start, curve, _PLACING_EPOCHS, self._limit())
        is_known = found.distances[:, 0] == 0
        places[is_known] = fixed[found.indices[is_known, 0]]
        return places

    def _checked(self, X: Any, is_fitting: bool) -> Any:
        if not (isinstance(self.metric, str) and self.metric in _METRICS):
            raise ValueError(
                f"metric is {self.metric!r}; expected one of {', '.join(map(repr, _METRICS))}"
            )
        self._check_indices(X)
        are_distances = self.metric == "precomputed"
        X = validate_data(
            self,
            X,
            reset=is_fitting,
            accept_sparse="csr",
            dtype=[np.float64, np.float32],
            ensure_non_negative=are_distances,
        )
        if are_distances and is_fitting and X.shape[0] != X.shape[1]:
            raise ValueError(f"X has shape {X.shape}; expected a square matrix of distances")
        if not isinstance(X, np.ndarray):
            X = scipy.sparse.csr_array(X, copy=not are_distances)
            if not are_distances:
                X.sum_duplicates()
        return X

    def _nearest(self, points: Any, queries: Any, count: int) -> Neighbours:
        return nearest(points, queries, count, self.metric, self._limit()())

    def _start(self, X: Any, dim: int, generator: np.random.Generator) -> Array | None:
        """Return the start that `init` gives, or None for the spectral one."""
        shape = X.shape[0], dim
        if not isinstance(self.init, str):
            start: Array = check_array(self.init, dtype=np.float64, input_name="init")
            if start.shape != shape:
                raise ValueError(f"init has shape {start.shape}; expected {shape}")
            return start
        if self.init not in _INITS:
            raise ValueError(
                f"init is {self.init!r}; expected an array, or one of "
                f"{', '.join(map(repr, _INITS))}"
            )
        if self.init == "pca":
            return _principal_components(X, dim, generator)
        return generator.uniform(-1, 1, shape) if self.init == "random" else None

    @property
    def _n_features_out(self) -> int:
        return int(self.embedding_.shape[1])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _are_equal(X: Any, points: Any) -> bool:
    if X.shape != points.shape or scipy.sparse.issparse(X) != scipy.sparse.issparse(points):
        return False
    return bool((points != X).sum() == 0)


def _principal_components(X: Any, dim: int, generator: np.random.Generator) -> Array:
    from sklearn.decomposition import PCA  # here, as few fits need it

    if dim >= min(X.shape):
        raise ValueError(
            f"init is 'pca', but X has shape {X.shape}; expected over {dim} rows and columns"
        )
    with one_thread("blas"):
        pca = PCA(dim, random_state=int(generator.integers(2**31)))
        return np.asarray(pca.fit_transform(X), np.float64)
