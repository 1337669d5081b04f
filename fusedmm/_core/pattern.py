"""The five stages of the fused kernel, and patterns of them."""

import dataclasses
import enum
from typing import TYPE_CHECKING, Any, TypeVar


class VOp(enum.Enum):
    """The vector stage: `t` from the row's features `x` and the neighbour's features `y`."""

    ROW = "row"  # x
    COL = "col"  # y
    ADD = "add"  # x + y
    SUB = "sub"  # x − y
    RSUB = "rsub"  # y − x
    MUL = "mul"  # x · y, element by element
    MAX = "max"  # max(x, y), element by element
    MIN = "min"  # min(x, y), element by element


class ROp(enum.Enum):
    """The reduce stage: `s` from `t`."""

    NONE = "none"  # t, still a vector
    SUM = "sum"  # Σ t
    SQNORM = "sqnorm"  # Σ t²
    NORM = "norm"  # √Σ t²
    DOT = "dot"  # Σ x · t


class SOp(enum.Enum):
    """The scalar stage: `h` from `s`, element by element if `s` is a vector."""

    IDENTITY = "identity"  # s
    SIGMOID = "sigmoid"  # 1 / (1 + exp(−s))
    ONE_MINUS_SIGMOID = "one_minus_sigmoid"  # 1 / (1 + exp(s))
    RELU = "relu"  # max(s, 0)
    LEAKY_RELU = "leaky_relu"  # max(s, 0.2 s)
    TANH = "tanh"  # tanh(s)
    EXP = "exp"  # exp(s)
    STUDENT_T = "student_t"  # −2 / (1 + s)
    FR = "fr"  # 1 + 1/s, where 1/0 counts as 0
    LINLOG = "linlog"  # log₂(1 + √s)
    FORCEATLAS = "forceatlas"  # √s + 1/s, where 1/0 counts as 0


class MOp(enum.Enum):
    """The message stage: the vector `v` that the edge sends."""

    NONE = "none"  # h, which must be a vector, so the reduce stage must be ``NONE``
    MUL_COL = "mul_col"  # h · y
    MUL_VEC = "mul_vec"  # h · t
    ADD_VEC = "add_vec"  # h + t


class AOp(enum.Enum):
    """The aggregate stage, over each edge's value times `v`. A row with no edges gives 0."""

    SUM = "sum"  # the sum
    MEAN = "mean"  # the sum over the row's count of edges
    MAX = "max"  # the maximum, element by element
    MIN = "min"  # the minimum, element by element


# The kernels know each member by its position in its enum: see _kernels/job.pxd.
_CODES = {member: k for stage in (VOp, ROp, SOp, MOp, AOp) for k, member in enumerate(stage)}
_Member = TypeVar("_Member", bound=enum.Enum)


def member_of(stage: type[_Member], choice: object, argument: str) -> _Member:
    """Return the stage's member that `choice` is or names, or raise an error about `argument`."""
    if isinstance(choice, stage):
        return choice
    names = [member.value for member in stage]
    if isinstance(choice, str) and choice in names:
        return stage(choice)
    raise (ValueError if isinstance(choice, str) else TypeError)(
        f"{argument} is {choice!r}; expected one of {', '.join(map(repr, names))}"
    )


@dataclasses.dataclass(frozen=True, init=False)
class Pattern:
    """A choice for each of the five stages of :func:`~fusedmm.fusedmm`.

    Each argument is a member of its enum, or that member's name in lower case.

    Parameters
    ----------
    vop : VOp or str
        Combines the two ends' features.
    rop : ROp or str
        Reduces that vector to a number, or keeps it.
    sop : SOp or str
        Applies a function.
    mop : MOp or str
        Makes the edge's message.
    aop : AOp or str
        Aggregates each row's messages.

    Examples
    --------
    >>> import fusedmm as fm
    >>> fm.Pattern("sub", "norm", "tanh", "mul_vec", fm.AOp.MEAN)
    Pattern(vop='sub', rop='norm', sop='tanh', mop='mul_vec', aop='mean')
    """

    vop: VOp
    rop: ROp
    sop: SOp
    mop: MOp
    aop: AOp

    def __init__(
        self, vop: VOp | str, rop: ROp | str, sop: SOp | str, mop: MOp | str, aop: AOp | str
    ) -> None:
        vars(self).update(
            vop=member_of(VOp, vop, "vop"),
            rop=member_of(ROp, rop, "rop"),
            sop=member_of(SOp, sop, "sop"),
            mop=member_of(MOp, mop, "mop"),
            aop=member_of(AOp, aop, "aop"),
        )
        if self.mop is MOp.NONE and self.rop is not ROp.NONE:
            raise ValueError(
                f"mop is 'none', which needs a vector, but rop {self.rop.value!r} gives a number; "
                "expected rop 'none' or another mop"
            )
        members = self.vop, self.rop, self.sop, self.mop, self.aop
        vars(self).update(
            names=" ".join([member.value for member in members]),
            codes=tuple([_CODES[member] for member in members]),
            reads_x=self.vop is not VOp.COL or self.rop is ROp.DOT,
            reads_y=self.vop is not VOp.ROW or self.mop is MOp.MUL_COL,
        )

    if TYPE_CHECKING:  # they follow from the five, so they are no fields
        names: str = ""
        codes: tuple[int, ...] = ()
        reads_x: bool = True
        reads_y: bool = True

    def __repr__(self) -> str:
        return "Pattern(vop={!r}, rop={!r}, sop={!r}, mop={!r}, aop={!r})".format(
            *self.names.split()
        )

    def __hash__(self) -> int:
        return hash(self.names)  # quicker than five enums'

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, tuple(self.names.split())


DOT = Pattern("mul", "sum", "identity", "mul_col", "sum")  # for kernels that run only its scoring
SPMM_PATTERNS = {aop.value: Pattern("col", "none", "identity", "none", aop) for aop in AOp}
NAMED_PATTERNS = {
    "dot": Pattern("mul", "sum", "identity", "mul_col", "sum"),
    "sigmoid": Pattern("mul", "sum", "sigmoid", "mul_col", "sum"),
    "one_minus_sigmoid": Pattern("mul", "sum", "one_minus_sigmoid", "mul_col", "sum"),
    "student_t": Pattern("sub", "sqnorm", "student_t", "mul_vec", "sum"),
    "fr": Pattern("rsub", "sqnorm", "fr", "mul_vec", "sum"),
    "linlog": Pattern("rsub", "sqnorm", "linlog", "mul_vec", "sum"),
    "forceatlas": Pattern("rsub", "sqnorm", "forceatlas", "mul_vec", "sum"),
    "gcn": SPMM_PATTERNS["sum"],
}


def as_reduction(reduce: object) -> str:
    """Check a reduction, and return its name."""
    is_name = isinstance(reduce, str) and reduce in SPMM_PATTERNS
    return str(reduce if is_name else member_of(AOp, reduce, "reduce").value)


def as_pattern(choice: object) -> Pattern:
    """Return the `Pattern` that the argument is or names."""
    if isinstance(choice, Pattern):
        return choice
    if isinstance(choice, str) and choice in NAMED_PATTERNS:
        return NAMED_PATTERNS[choice]
    raise (ValueError if isinstance(choice, str) else TypeError)(
        f"pattern is {choice!r}; "
        f"expected a Pattern or one of {', '.join(map(repr, NAMED_PATTERNS))}"
    )
