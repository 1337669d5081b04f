# Every _stages_<instruction set>_<element> module. Each name is a capsule of a job.pxd Kernel.

ROWS: object
EDGES: object
LIMIT: object
