"""UMAP and ALS on the fused kernels, as scikit-learn transformers.

They need the ``estimators`` extra. :doc:`umap` and :doc:`als` show their use.
"""

# _umap and _als have the classes, and _base what they share. _neighbours finds each point's
# nearest, and _fuzzy turns their distances into a graph. _factors has the alternating passes.
# _pools limits other libraries' threads.

from fusedmm._core.exports import set_public_module as _set_public_module
from fusedmm._core.extras import require as _require

_require("sklearn", "fusedmm.estimators", extra="estimators")

from ._als import ALS  # noqa: E402
from ._umap import UMAP  # noqa: E402

__all__ = ["ALS", "UMAP"]

_set_public_module(__name__, __all__)
