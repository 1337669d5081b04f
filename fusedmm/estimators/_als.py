"""The estimator ALS, and its recommendations."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.validation import check_is_fitted, validate_data

from fusedmm._core.aliases import Array
from fusedmm._core.conversion import as_sparse
from fusedmm._core.dense import as_count, as_number
from fusedmm._core.memory import check_fits
from fusedmm._core.sparse import Sparse

from ._base import Transformer
from ._factors import FixedItems, fitted_items

_BLOCK_SCORES = 2**23
_LEAST_BLOCK_USERS = 16  # or the items' factors would be read for too few products


class ALS(Transformer):
    """Factorise implicit feedback, such as purchases or plays, by alternating least squares.

    This is the model of Hu, Koren and Volinsky (2008). A row of the input is a user, and a column
    an item. The dot product of their factors is fitted to 1 where the matrix has an entry, and to
    0 elsewhere. An entry counts by its confidence, and an empty place by 1.

    Parameters
    ----------
    n_components : int
        The number of factors.
    regularization : float
        The weight of the factors' squares.
    alpha : float
        An entry times this is its confidence, as in the ``implicit`` package.
    max_iter : int
        How often the users and the items are solved in turn.
    random_state : int, Generator or RandomState, optional
        Seeds the start. The same seed gives the same bits on any number of threads.
    n_jobs : int, optional
        The most threads to use. By default, the OpenMP limit.
    verbose : bool
        Show a bar on standard error.

    Attributes
    ----------
    components_ : ndarray, shape (n_components, items)
        The items' factors. They are float64 if the input was, and float32 otherwise. An item with
        no entries has zeros.
    n_iter_ : int
        The iterations that ran.

    Examples
    --------
    >>> import numpy as np
    >>> from fusedmm.estimators import ALS
    >>> R = np.array([[1, 1, 1, 0, 0], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1]])
    >>> items, scores = ALS(2, alpha=5, random_state=0).fit(R).recommend(R[[1]], n=1)
    >>> items
    array([[2]])
    """

    def __init__(
        self,
        n_components: int = 64,
        *,
        regularization: float = 0.01,
        alpha: float = 1.0,
        max_iter: int = 15,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.regularization = regularization
        self.alpha = alpha
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: object = None) -> "ALS":
        """Learn the items' factors.

        Parameters
        ----------
        X : sparse matrix or array_like, shape (users, items)
            Its values must be finite and not negative. Duplicates add up, and a zero is no entry.
        y : None
            Is ignored.

        Returns
        -------
        ALS
            The estimator itself.
        """
        rank = as_count(self.n_components, "n_components", 1)
        iterations, generator = as_count(self.max_iter, "max_iter", 1), self._generator()
        C = self._confidences(X, is_fitting=True)
        dtype = C.data.dtype
        sizes = {"X": C, "n_components": rank}
        check_fits((2 * sum(C.shape) + 16 * rank) * rank * dtype.itemsize, sizes)
        users, items = (generator.random((count, rank), dtype) * 0.01 for count in C.shape)
        self.components_ = fitted_items(
            C, users, items, self._regularization(), iterations, bool(self.verbose), self._limit()
        ).T
        self.n_iter_ = iterations
        return self

    def transform(self, X: Any) -> Array:
        """Fit each row's factors to the items' factors, which stay fixed.

        Parameters
        ----------
        X : sparse matrix or array_like, shape (users, items)
            The users may be new ones.

        Returns
        -------
        ndarray, shape (users, n_components)
            A user with no entries gets zeros.
        """
        check_is_fitted(self)
        return self._users(self._confidences(X, is_fitting=False))

    def recommend(self, X: Any, n: int = 10) -> tuple[Array, Array]:
        """Find the best items for each row, among those that it has no entry for.

        Parameters
        ----------
        X : sparse matrix or array_like, shape (users, items)
            What each user has so far. They may be new users.
        n : int
            How many items each one gets.

        Returns
        -------
        items : ndarray of int64, shape (users, n)
            The best comes first. If fewer than `n` are left, the row ends in -1.
        scores : ndarray, shape (users, n)
            The factors' dot products, with ``-inf`` beside each -1.
        """
        check_is_fitted(self)
        count, C = as_count(n, "n", 1), self._confidences(X, is_fitting=False)
        check_fits(12 * C.shape[0] * count, {"X": C, "n": count})
        return _best_items(self._users(C), self.components_, C, count)

    def _users(self, C: Sparse) -> Array:
        return FixedItems(self.components_.T, self._regularization(), self._limit()).users(C)

    def _regularization(self) -> float:
        weight = as_number(self.regularization, "regularization")
        if not 0 <= weight < math.inf:
            raise ValueError(f"regularization is {weight}; expected a finite number from 0 up")
        return weight

    def _confidences(self, X: Any, is_fitting: bool) -> Sparse:
        alpha = as_number(self.alpha, "alpha")
        if not 0 < alpha < math.inf:
            raise ValueError(f"alpha is {alpha}; expected a positive, finite number")
        self._check_indices(X)
        dtype = [np.float32, np.float64] if is_fitting else self.components_.dtype
        X = validate_data(
            self, X, reset=is_fitting, accept_sparse="csr", dtype=dtype, ensure_non_negative=True
        )
        C = scipy.sparse.csr_array(X, copy=True)
        C.sum_duplicates()
        C.eliminate_zeros()
        with np.errstate(over="ignore"):
            C.data *= alpha
        if C.nnz and C.data.max() > math.sqrt(np.finfo(C.dtype).max) / 1e4:
            raise ValueError(
                f"X times alpha holds {C.data.max():.3g}, whose square is too large for {C.dtype}; "
                "expected smaller confidences, such as their logarithms"
            )
        return as_sparse(C)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _best_items(users: Array, components: Array, known: Sparse, count: int) -> tuple[Array, Array]:
    """Score a block of users at a time, and search the groups of items with the best maxima."""
    total = components.shape[1]
    depth = max(math.isqrt(total // count) // 2, 1)
    groups = max(-(-total // depth), count)  # item j is in group j % groups
    step = max(_BLOCK_SCORES // total, _LEAST_BLOCK_USERS)
    room = np.full((min(step, len(users)), depth * groups), -np.inf, users.dtype)
    items = np.empty((len(users), count), np.int64)
    scores = np.empty(items.shape, users.dtype)
    for first in range(0, len(users), step):
        part, indptr = slice(first, first + step), known.indptr[first : first + step + 1]
        block, rows = room[: len(indptr) - 1], np.arange(len(indptr) - 1)
        np.matmul(users[part], components, out=block[:, :total])
        block[np.repeat(rows, np.diff(indptr)), known.indices[indptr[0] : indptr[-1]]] = -np.inf
        maxima = block.reshape(len(rows), depth, groups).max(1)
        best = np.argpartition(maxima, groups - count, axis=1)[:, groups - count :]
        candidates = (np.sort(best)[:, None] + groups * np.arange(depth)[:, None]).reshape(
            len(rows), -1
        )
        values = np.take_along_axis(block, candidates, 1)
        ranked = np.argsort(-values, kind="stable")[:, :count]
        items[part], scores[part] = (np.take_along_axis(a, ranked, 1) for a in (candidates, values))
    items[scores == -np.inf] = -1
    return items, scores
