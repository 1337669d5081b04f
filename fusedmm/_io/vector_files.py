"""Writes each node's label and vector as word2vec text, CSV or .npz."""

import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np

from fusedmm._core.aliases import Array

from .numbers import is_number

NPZ_VERSION = 1
WORD2VEC_SUFFIXES = ("", ".txt", ".emb", ".embd", ".emd", ".vec", ".w2v", ".word2vec")


def _write_lines(file: BinaryIO, starts: Iterable[str], Z: Array, separator: str) -> None:
    numbers = f"{separator}%.9g" * Z.shape[1] + "\n"  # nine digits bring every float32 back
    for start, vector in zip(starts, Z, strict=True):
        file.write((start + numbers % tuple(vector.tolist())).encode())


def as_words(nodes: list[str]) -> list[str]:
    """Replace the spaces in labels by underscores, as word2vec does, refusing any that collide."""
    words = [re.sub(r"\s", "_", node) for node in nodes]
    owners: dict[str, str] = {}
    for node, word in zip(nodes, words, strict=True) if words != nodes else ():
        if owners.setdefault(word, node) != node:
            raise ValueError(
                f"word2vec text has no spaces in labels, so {owners[word]!r} and {node!r} would "
                "become one; expected an output that ends in .csv or .npz"
            )
    return words


def write_word2vec(file: BinaryIO, words: list[str], Z: Array) -> None:
    file.write(f"{Z.shape[0]} {Z.shape[1]}\n".encode())
    _write_lines(file, words, Z, " ")


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet would run the text, so that it gets an apostrophe in front."""
    return text.lstrip("'").startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number(text)


def _text_cell(text: str) -> str:
    return ("\"'" if is_formula(text) else '"') + text.replace('"', '""') + '"'


def write_csv(file: BinaryIO, texts: dict[str, list[str]], names: Sequence[str], Z: Array) -> None:
    """Write the columns of text, then those of Z under these names."""
    file.write((",".join([*texts, *names]) + "\n").encode())
    starts = (",".join(map(_text_cell, cells)) for cells in zip(*texts.values(), strict=True))
    _write_lines(file, starts, Z, ",")


def write_npz(file: BinaryIO, nodes: list[str], Z: Array) -> None:
    np.savez(file, embedding=Z, nodes=np.array(nodes, str), version=NPZ_VERSION)
