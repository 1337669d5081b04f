"""One rank's part of a graph, as arrays: how it is cut out, and how it is stored."""

import dataclasses
import hashlib
import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.sparse import Sparse
from fusedmm._io.writing import replacing

VERSION = 1
MANIFEST = "shards.json"
_SHARD_NAME = re.compile(r"shard-\d+-[0-9a-f]{16}\.npz")
_DAMAGE = (ValueError, KeyError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclasses.dataclass(frozen=True)
class Shard:
    """One rank's vertices and edges, and the rows that it exchanges."""

    vertices: Array  # their ids, rising
    edges: Array  # their places in the whole graph's edge order, rising
    rows: Array  # of each edge, among `vertices`
    columns: Array  # likewise, and past them among the remote rows in the order that they arrive
    values: Array
    sent_rows: Array  # among `vertices`, for one rank after another
    sent_counts: Array  # for each rank
    received_counts: Array


def digest(*arrays: Array) -> str:
    state = hashlib.sha256()
    for array in arrays:
        state.update(f"{array.dtype}{array.shape}".encode())
        state.update(np.ascontiguousarray(array).view(np.uint8).data)
    return state.hexdigest()[:16]


class Edges:
    """A whole square graph, in its edge order."""

    def __init__(self, A: Sparse) -> None:
        if A.shape[0] != A.shape[1]:
            raise ValueError(f"A has shape {A.shape}; expected a square matrix")
        index = np.int32 if A.shape[0] < 2**31 else np.int64
        ends: list[Array] = [end.astype(index, copy=False) for end in A.coordinates()]
        self.rows, self.columns = ends
        self.count, self.values = A.shape[0], A.data
        self.has_values = bool((A.data != 1).any())
        self.digest = digest(np.array([self.count]), self.rows, self.columns, self.values)


class Cut:
    """A graph with an owner for each vertex, from which each rank's shard is cut out."""

    def __init__(self, graph: Edges, owners: Array, parts: int) -> None:
        self.graph, self.owners, self.parts = graph, owners, parts
        self.readers = owners.astype(np.int32)[graph.rows]
        is_cut = self.readers != owners.astype(np.int32)[graph.columns]
        reads = np.unique(
            self.readers[is_cut].astype(np.int64) * graph.count + graph.columns[is_cut]
        )
        self.receivers, self.crossing = np.divmod(reads, max(graph.count, 1))
        self.senders = owners[self.crossing]

    def shard(self, part: int) -> Shard:
        graph, vertices = self.graph, np.flatnonzero(self.owners == part)
        edges = np.flatnonzero(self.readers == part)
        is_received, is_sent = self.receivers == part, self.senders == part
        senders = self.senders[is_received]
        remote = self.crossing[is_received][np.argsort(senders, kind="stable")]
        places = np.empty(graph.count, graph.rows.dtype)
        places[np.concatenate([vertices, remote])] = np.arange(len(vertices) + len(remote))
        return Shard(
            vertices.astype(np.int64),
            edges.astype(np.int64),
            places[graph.rows[edges]],
            places[graph.columns[edges]],
            graph.values[edges],
            places[self.crossing[is_sent]],
            np.bincount(self.receivers[is_sent], minlength=self.parts),
            np.bincount(senders, minlength=self.parts),
        )


def save(cut: Cut, folder: Path) -> None:
    """Write every shard, and then the manifest.

    The manifest names its own files, so the earlier shards hold until it is written.
    """
    folder.mkdir(parents=True, exist_ok=True)
    fingerprint = digest(
        np.frombuffer(cut.graph.digest.encode(), np.uint8), cut.owners, np.array([cut.parts])
    )
    names = [f"shard-{part}-{fingerprint}.npz" for part in range(cut.parts)]
    for part, name in enumerate(names):
        shard = cut.shard(part)
        values = shard.values if shard.values.dtype.kind != "V" else shard.values.astype(np.float32)
        with replacing(folder / name) as file:
            arrays: dict[str, Any] = vars(shard) | {"values": values, "name": np.array(name)}
            np.savez(file, **arrays)
    manifest = {"version": VERSION, "has_values": cut.graph.has_values, "files": names}
    with replacing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=1).encode())
    for path in list(folder.iterdir()):
        if _SHARD_NAME.fullmatch(path.name) and path.name not in names:
            path.unlink(missing_ok=True)


def load(folder: Path, part: int, parts: int) -> tuple[Shard, bool, str]:
    """Return one rank's shard, whether the graph has values, and a name shared by all shards."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["version"]
        names, has_values = (
            (manifest["files"], manifest["has_values"]) if version <= VERSION else ([], False)
        )
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    if version > VERSION:
        raise ValueError(f"{folder} was saved by a later fusedmm, in format {version}; upgrade it")
    if len(names) != parts:
        raise ValueError(f"{folder} has shards for {len(names)} ranks; expected them for {parts}")
    path = folder / Path(names[part]).name
    with path.open("rb") as file:
        try:
            with np.load(file) as stored:
                if member := stored.zip.testzip():  # NumPy stops short of a checksum if misled
                    raise ValueError(f"{member} fails its checksum")
                if (name := str(stored["name"])) != path.name:
                    raise ValueError(f"it holds {name}")
                shard = Shard(
                    **{field.name: stored[field.name] for field in dataclasses.fields(Shard)}
                )
        except _DAMAGE as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    return shard, bool(has_values), names[0]
