"""What a call asks for, and the ways of doing it."""

from typing import NamedTuple

FORMATS = ("csr", "panels", "slices", "diagonals")
MOST_BLOCKS = 64  # each has an indptr
MOST_PREFETCH = 128  # see block.pxi


class Work(NamedTuple):
    """A work describes calls that are alike enough to share a strategy.

    "vector" is a sum of one feature. "sum" and "extreme" treat each feature by itself, and the
    others need a neighbour's whole row: "fused", "fused extreme", "dots" and "attention". An edge
    function counts as the one that it resembles.
    """

    family: str
    width: int  # elements gathered for an edge
    dtype: str
    is_product: bool = False  # it is A @ X, with the plan's own values
    is_function: bool = False

    @property
    def itemsize(self) -> int:
        return {"float64": 8, "float32": 4}.get(self.dtype, 2)

    @property
    def row_bytes(self) -> int:
        return self.width * self.itemsize

    def __str__(self) -> str:
        kind = "A @ X" if self.is_product else self.family
        if self.is_function:
            kind += " function"
        width = f", width {self.width}" if self.width > 0 else ""
        return f"{kind}{width}, {self.dtype}"


def family_of(is_featurewise: bool, is_extreme: bool) -> str:
    if is_featurewise:
        return "extreme" if is_extreme else "sum"
    return "fused extreme" if is_extreme else "fused"


class Strategy(NamedTuple):
    """A strategy says how the CPU walks the matrix. A size of 0 turns that option off.

    A format other than CSR goes with no other option, and reordering does not go with blocks.
    """

    column_block: int = 0
    feature_tile: int = 0
    reorders: bool = False
    format: str = "csr"
    prefetch: int | None = None  # in edges; None lets the driver decide

    def __str__(self) -> str:
        formats = {"panels": "row panels", "slices": "sliced ELL", "diagonals": "sliced diagonals"}
        words = [
            formats.get(self.format),
            self.reorders and "reordered rows",
            self.column_block and f"blocks of {self.column_block:,} columns",
            self.feature_tile and f"tiles of {self.feature_tile}",
        ]
        text = ", ".join(word for word in words if word) or "plain CSR"
        return text if self.prefetch is None else f"{text}, prefetch {self.prefetch or 'off'}"


PLAIN = Strategy()


class Mapping(NamedTuple):
    """A mapping says how a GPU's threads share the rows. 0 leaves a size to the matrix."""

    team: int = 0  # threads on one row: a part of a warp, a warp, or a block
    edges_per_group: int = 0  # a row that would give a team's groups of lanes more is split
    is_binned: bool = False  # each row's length picks its team
    stages_indices: bool = False
    keeps_hubs: bool = False
    cusparse: int = 0  # its algorithm, in place of our kernel
    shuffles_edges: bool = False  # a team loads indices and values at once, and passes them round
    tile_bytes: int = 0  # of each row's features in one sweep of the matrix
    scales_pieces: bool = False  # their size follows the count of edges

    def __str__(self) -> str:
        words = [
            self.team and f"teams of {self.team}",
            self.edges_per_group and f"pieces of {self.edges_per_group} edges a group",
            self.is_binned and "teams by row length",
            self.stages_indices and "staged indices",
            self.keeps_hubs and "hubs in shared memory",
            self.shuffles_edges and "edges by shuffle",
            self.tile_bytes and f"tiles of {self.tile_bytes} bytes",
            self.scales_pieces and "pieces by the edge count",
            self.cusparse and f"cuSPARSE algorithm {self.cusparse}",
        ]
        return ", ".join(word for word in words if word) or "teams by the mean row"


Choice = Strategy | Mapping


class Trial(NamedTuple):
    """A trial holds the seconds of the whole call, and those of building the format."""

    strategy: Choice
    seconds: float | None  # None if its result was not the plain kernel's
    building: float


class Record(NamedTuple):
    """A record holds what tuning found. The first trial is the plain kernel's."""

    choice: Choice
    trials: tuple[Trial, ...]
    budget: float | None  # if that cut the search short


Records = dict[tuple[str, Work], Record]  # by hardware and work
