"""How well an embedding predicts the nodes' classes."""

import warnings

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._io.labels import Classes

TRAINED_SHARE, SPLITS = 0.25, 5


def check_scorable(classes: Classes) -> None:
    """Raise `ValueError` if there are too few labelled nodes or classes to score."""
    count = len(np.unique(classes.nodes))
    if len(classes.names) < 2 or count * TRAINED_SHARE < 1:
        raise ValueError(
            f"the labels put {count} nodes in {len(classes.names)} classes; "
            "scoring needs at least 4 nodes and 2 classes"
        )


def f1_scores(Z: Array, classes: Classes) -> tuple[float, float]:
    """Return micro- and macro-F1 of one-vs-rest logistic regression, averaged over random splits.

    Each test node is predicted as many classes as it has.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score

    labelled, rows = np.unique(classes.nodes, return_inverse=True)
    truth = np.zeros((len(labelled), len(classes.names)), bool)
    truth[rows, classes.classes] = True
    scores = []
    for seed in range(SPLITS):
        order = np.random.default_rng(seed).permutation(len(labelled))
        train, test = np.split(order, [int(len(order) * TRAINED_SHARE)])
        seen, unseen = (Z[labelled[part]].astype(np.float64) for part in (train, test))
        odds = np.empty(truth[test].shape)
        for number, members in enumerate(truth[train].T):
            if members.all() or not members.any():
                odds[:, number] = np.inf if members.all() else -np.inf
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                model = LogisticRegression(max_iter=1000).fit(seen, members)
            odds[:, number] = model.decision_function(unseen)
        ranks = (-odds).argsort(1).argsort(1)
        predicted = ranks < truth[test].sum(1, keepdims=True)
        scores.append(
            [
                f1_score(truth[test], predicted, average=a, zero_division=0)
                for a in ("micro", "macro")
            ]
        )
    micro, macro = np.mean(scores, axis=0)
    return float(micro), float(macro)
