"""ProNE (Zhang, Dong, Wang, Tang and Ding, 2019) in SciPy, with its authors' settings.

It runs in float32, which is faster than their float64 and scores the same.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

ORDER, MU, THETA = 10, 0.2, 0.5


def embed(A: scipy.sparse.csr_array, dim: int = 128, seed: int = 0) -> np.ndarray:
    A = scipy.sparse.csr_array(A, dtype=np.float32)
    ratios = normalize(A, "l1")
    noise = ratios.sum(axis=0) ** 0.75
    ratios.data = np.log(ratios.data * noise.sum() / (A.data * noise[A.indices]))
    U, strengths, _ = randomized_svd(ratios, dim, n_iter=5, random_state=seed)
    start = normalize(U * np.sqrt(strengths))

    identity = scipy.sparse.eye_array(A.shape[0], dtype=np.float32, format="csr")
    looped = A + identity
    shifted = (1 - MU) * identity - normalize(looped, "l1")

    def band(X: np.ndarray) -> np.ndarray:
        return 0.5 * (shifted @ (shifted @ X)) - X

    bessel = [float(2 * (-1) ** k * scipy.special.iv(k, THETA)) for k in range(ORDER)]
    before, term = start, band(start)
    filtered = bessel[0] / 2 * before + bessel[1] * term
    for coefficient in bessel[2:]:
        before, term = term, 2 * band(term) - before
        filtered += coefficient * term
    U, strengths, _ = scipy.linalg.svd(
        looped @ (start - filtered), full_matrices=False, overwrite_a=True, check_finite=False
    )
    return normalize(U * np.sqrt(strengths))
