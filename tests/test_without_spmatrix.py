"""SciPy is retiring its matrix classes, and fusedmm must not need them."""

from support import printed_by


def test_arrays_work_where_scipy_has_no_matrix_classes():
    code = """
        import numpy as np, scipy.sparse as sp, scipy.sparse.linalg, scipy.sparse.csgraph
        for name in [name for name in vars(sp) if name.endswith("_matrix") or name == "spmatrix"]:
            delattr(sp, name)
        import fusedmm as fm
        A, x = sp.csr_array([[0.0, 2.0], [1.0, 3.0]]), np.array([1.0, 10.0])
        print(fm.spmm(A, x), fm.accelerate(A.tocoo()) @ x, (fm.plan(A) @ A.tocsc()).toarray()[1])
    """
    assert printed_by(code) == "[20. 31.] [20. 31.] [ 3. 11.]"
