"""What the estimators share: their stored format, their seeds and their threads."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fusedmm._core.aliases import Limit
from fusedmm._core.conversion import checked_sparse
from fusedmm._core.dense import as_count
from fusedmm._core.threads import thread_limit

_FORMAT_VERSION = 1


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    random_state: Any
    n_jobs: int | None

    def _generator(self) -> np.random.Generator:
        seed = self.random_state
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31)
        elif not (seed is None or isinstance(seed, np.random.Generator)):
            seed = as_count(seed, "random_state", 0)
        return np.random.default_rng(seed)

    def _workers(self) -> int | None:
        """Return `n_jobs` as a number of threads, or None for the usual limit."""
        if self.n_jobs is None or self.n_jobs == -1:
            return None
        if isinstance(self.n_jobs, int) and self.n_jobs < 0:
            return max(thread_limit(None)() + 1 + self.n_jobs, 1)
        return as_count(self.n_jobs, "n_jobs", 1)

    def _limit(self) -> Limit:
        return thread_limit(self._workers())

    def _check_indices(self, X: Any) -> None:
        """Refuse a broken CSR or CSC matrix, whose indices SciPy's routines would trust."""
        if getattr(X, "format", None) in ("csr", "csc"):
            checked_sparse(X, "X", self._limit())

    def __getstate__(self) -> dict[str, Any]:
        return {"format_version": _FORMAT_VERSION, "attributes": dict(vars(self))}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if (version := stored.get("format_version")) != _FORMAT_VERSION:
            raise ValueError(
                f"the pickled {type(self).__name__} has format version {version}; expected "
                f"{_FORMAT_VERSION}. Load it with a later release of fusedmm"
            )
        self.__dict__.update(stored["attributes"])
