"""The operations that an expression is made of. A test holds every table to this list."""

import enum


class Op(enum.Enum):
    """What a node computes. An element-wise operation has NumPy's name, where there is one."""

    # Leaves
    INPUT = "input"
    CONSTANT = "constant"
    COUNTING = "counting"  # 0, 1, 2 and so on
    EDGE_ID = "edge_id"

    # Moving elements
    VIEW = "view"  # a slice, a transpose or a broadcast
    ASSEMBLE = "assemble"  # writes parts into zeros, as a concatenation does
    PACKED = "packed"  # a contiguous copy
    TAKE = "take"  # indexes the first axis by an integer of each edge

    # Combining the elements of one edge
    SUM = "sum"
    MAX = "max"
    PRODUCT = "product"  # by a matrix that all edges share
    CHOSEN_PRODUCT = "chosen_product"  # by one of several matrices

    # Combining edges, and marks. The lowering removes these before a back end sees them.
    SCATTER = "scatter"  # reduces over each row's edges
    SOFTMAX = "softmax"  # normalises over each row's edges
    DETACH = "detach"  # passes no gradient

    # Element-wise
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    FLOOR_DIVIDE = "floor_divide"
    REMAINDER = "remainder"
    POWER = "power"
    NEGATIVE = "negative"
    ABSOLUTE = "absolute"
    SIGN = "sign"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    WHERE = "where"
    LESS = "less"
    LESS_EQUAL = "less_equal"
    EQUAL = "equal"
    NOT_EQUAL = "not_equal"
    SAME_BITS = "same_bits"
    LOGICAL_AND = "logical_and"
    LOGICAL_OR = "logical_or"
    LOGICAL_NOT = "logical_not"
    CAST = "cast"
    INDEX = "index"  # counts from the end if negative, then is clamped to the length in `detail`
    SQRT = "sqrt"
    ROOT = "root"  # sqrt, whose derivative at 0 counts as 0
    EXP = "exp"
    LOG = "log"
    LOG1P = "log1p"
    TANH = "tanh"
    SIN = "sin"
    COS = "cos"
    EXPIT = "expit"
    ERF = "erf"
    DRAW = "draw"  # a uniform number from an edge's id, a seed and a place: see draws.pxd

    __hash__ = object.__hash__  # Enum's own is Python code, and every new node is hashed
