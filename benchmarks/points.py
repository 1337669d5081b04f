"""The points that UMAP is timed and scored on, each with their classes."""

import functools
from typing import Any

import numpy as np
import scipy.sparse
import suite
from sklearn import datasets
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

import fusedmm as fm


def newsgroups() -> tuple[Any, Any]:
    rows = TfidfTransformer(sublinear_tf=True).fit_transform(suite.graph("newsgroups"))
    reduced = TruncatedSVD(50, random_state=0).fit_transform(fm.accelerate(rows))
    return normalize(reduced), np.load(suite.data_file("newsgroups.labels.npy"))


def swiss_roll() -> tuple[Any, Any]:
    places, along = datasets.make_swiss_roll(10_000, noise=0.1, random_state=0)
    return places, np.digitize(along, np.quantile(along, np.arange(1, 12) / 12))


def pubmed() -> tuple[Any, Any]:
    A = scipy.sparse.csr_array(suite.graph("pubmed"))
    return fm.embed(A, 50, rng=0), np.load(suite.data_file("pubmed.labels.npy"))


def clouds(count: int, classes: int = 30) -> tuple[Any, Any]:
    """Draw overlapping clouds in 50 dimensions, each of which is flat in all but eight."""
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=count)
    centres, axes = rng.normal(0, 0.3, (classes, 50)), rng.normal(0, 0.3, (classes, 8, 50))
    places = rng.standard_normal((count, 50), np.float32) * np.float32(0.3)
    for label in range(classes):
        members = np.flatnonzero(labels == label)
        places[members] += centres[label] + rng.normal(size=(len(members), 8)) @ axes[label]
    return places, labels


SETS = {
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "swiss roll": swiss_roll,
    "newsgroups": newsgroups,
    "pubmed": pubmed,
    "200,000 points": lambda: clouds(200_000),
}


@functools.lru_cache(1)
def points(name: str) -> tuple[Any, Any]:
    places, classes = SETS[name]()
    return places.astype(np.float32), classes
