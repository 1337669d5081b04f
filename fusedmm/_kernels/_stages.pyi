# Every _stages_<instruction set>_<element> module. Each name is a capsule of a kernel: see job.pxd.

ROWS: object
EDGES: object
EDGE_LIST: object
ATTENTION: object
ATTENTION_GRADIENT: object
SOFTMAX: object
SOFTMAX_GRADIENT: object
WINNERS: object
WINNERS_GRADIENT: object
PATTERN_GRADIENT: object
STEP: object
LIMIT: object
GENERATED: object
VECTOR: object
SLICES: object
DIAGONALS: object
PANELS: object
PLACED: object
