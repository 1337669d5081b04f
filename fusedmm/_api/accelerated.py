"""SciPy's own CSR and CSC classes, with their products on our kernels.

They override the methods through which SciPy gives a product to a format, so that SciPy still
checks and shapes the operands. They keep nothing between calls, so no product can be stale.
"""

import functools
from collections.abc import Callable
from typing import Any

import scipy.sparse

from fusedmm._core.aliases import FORMATS_BY_CLASS
from fusedmm._core.sparse import check_rows_fit
from fusedmm._dispatch import SCIPY_EXECUTABLES, scipy_products

_Product = Callable[[Any, Any], Any]


def accelerate(M: Any) -> Any:
    """The same SciPy matrix, with its products on fusedmm's kernels.

    Pass the result to code that expects a SciPy matrix, such as scikit-learn's. Shapes, dtypes,
    formats and errors are SciPy's, and values are SciPy's up to rounding. Its transposes, copies,
    slices, pickles and other CSR or CSC results are accelerated too.

    Parameters
    ----------
    M : sparse array or sparse matrix
        A CSR or CSC matrix is not copied, and a change to either object shows in both. Any other
        format is converted to CSR.

    Returns
    -------
    sparse array or sparse matrix
        An instance of the class of `M`, or of the CSR class of its kind.

    See Also
    --------
    plan : A snapshot, which can be faster still, for code that takes a `LinearOperator`.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> X = fm.accelerate(sp.csr_array([[0.0, 2.0], [1.0, 3.0]]))
    >>> isinstance(X, sp.csr_array)
    True
    >>> X.T @ np.array([1.0, 10.0])
    array([10., 32.])
    """
    if FORMATS_BY_CLASS.get(type(M)) != "csr":  # which skip the slower checks
        if not scipy.sparse.issparse(M):
            raise TypeError(
                f"M is of type {type(M).__name__}; expected a SciPy sparse array or matrix"
            )
        M = _compressed(M)
    return M if isinstance(M, _Accelerated) else _twin(M, _accelerated(M.__class__))


def _compressed(M: Any) -> Any:
    if M.format in ("csr", "csc"):
        return M
    if M.ndim == 2:
        check_rows_fit(M.shape, "M")
    return M.tocsr()


def _twin(M: Any, kind: type) -> Any:
    """Return an instance of `kind` that shares the attributes of `M`, even those set later."""
    twin: Any = object.__new__(kind)
    twin.__dict__ = vars(M)
    return twin


class _Accelerated:
    _plain: Any

    @property
    def _csr_container(self) -> type:
        return _accelerated(super()._csr_container)  # type: ignore[misc]

    @property
    def _csc_container(self) -> type:
        return _accelerated(super()._csc_container)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickle as SciPy's class and a call of `accelerate`, so that no private name is stored."""
        plain = object.__new__(self._plain)
        vars(plain).update(vars(self))
        return accelerate, (plain,)


@functools.cache
def _accelerated(plain: type) -> type:
    """Make the accelerated subclass. It has SciPy's name, which SciPy's messages show."""
    members: dict[str, Any] = {"_plain": plain, "__doc__": plain.__doc__}
    members |= {f"__r{name}__": _reflected(plain, name) for name in ("matmul", "mul", "add", "sub")}
    for ours, names in _HOOKS.items():
        members |= {
            name: _hook(ours, getattr(plain, name)) for name in names if hasattr(plain, name)
        }
    accelerated = type(plain.__name__, (_Accelerated, plain), members)
    if plain in SCIPY_EXECUTABLES:
        SCIPY_EXECUTABLES[accelerated] = SCIPY_EXECUTABLES[plain]
    return accelerated


def _hook(ours: _Product, theirs: _Product) -> _Product:
    def product(M: Any, other: Any) -> Any:
        result = ours(M, other)
        return theirs(M, other) if result is None else result

    return product


def _by_sparse(M: Any, other: Any) -> Any:
    result = scipy_products.by_sparse(M, other)
    return None if result is None else _twin(result, type(M))


# The names with "_mul" are those of SciPy 1.12.
_HOOKS: dict[_Product, tuple[str, ...]] = {
    scipy_products.by_dense: (
        "_matmul_vector",
        "_matmul_multivector",
        "_mul_vector",
        "_mul_multivector",
    ),
    _by_sparse: ("_matmul_sparse", "_mul_sparse_matrix"),
}


def _reflected(plain: type, name: str) -> _Product:
    """Make a reflected operator, which Python tries first if the left operand is SciPy's."""
    theirs = getattr(plain, f"__r{name}__")

    def reflected(M: Any, other: Any) -> Any:
        if type(other) is plain:
            return getattr(accelerate(other), f"__{name}__")(M)
        return theirs(M, other)

    return reflected
