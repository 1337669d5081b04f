/* The contract between the engine and the stages that are generated for an edge function.
 *
 * A generated library exports fm_stages. The engine walks the matrix, checks it, and calls `run`
 * on each block of edges. The stages see addresses, never an index.
 */
#ifndef FUSEDMM_EDGE_STAGES_H
#define FUSEDMM_EDGE_STAGES_H

#include <stddef.h>
#include <stdint.h>

/* A table may be read this far past a block's last edge, and all but a row table `ahead` more. */
#define FM_SPARE_EDGES 16

typedef struct {
    char *data;
    ptrdiff_t stride; /* in bytes, from one row to the next */
} fm_rows;

/* What a table holds for each edge of the block. */
typedef enum {
    FM_COLUMN_TABLE, /* the address of its column's row of the operand */
    FM_ROW_TABLE,    /* the address of its row's */
    FM_EDGE_TABLE,   /* the address of its own */
    FM_VALUE_TABLE,  /* its one real */
    FM_ID_TABLE      /* the bits of its place in the caller's order, as wide as a real */
} fm_table_kind;

typedef struct {
    fm_table_kind kind;
    int operand;
} fm_table;

typedef struct fm_block {
    const fm_rows *operands; /* the inputs, the results, then the winners or softmax statistics */
    const void **tables;
    const int *stops; /* where each row's edges end within the block */
    ptrdiff_t edges;
    ptrdiff_t rows;    /* that end in this block */
    ptrdiff_t is_open; /* one more follows them, and goes on later */
    ptrdiff_t ahead;   /* how many edges ahead to prefetch; 0 is off */
    int64_t first_row;
    int64_t earlier_edges; /* of the first row, in earlier blocks */
    void *carry;           /* the open row's reals; its winners start at the next whole vector */
    void *totals;          /* this task's sums over all its edges */
    char *scratch;
    /* Turns `scores` into `weights`, and shrinks the carry to its share. See tables.pxi. */
    void (*softmax)(const struct fm_block *);
    void *scores, *weights;
} fm_block;

/* A result with a row for each of the matrix's. */
typedef struct {
    int operand;
    ptrdiff_t width, carry_at; /* in reals */
} fm_row_result;

typedef struct {
    int (*run)(const fm_block *); /* 0 if an integer operand indexes out of range */
    ptrdiff_t block_edges, ahead;
    ptrdiff_t work; /* an edge takes about as long as adding up this many features */
    ptrdiff_t carry_width;
    ptrdiff_t heads; /* of the softmax; 0 without one */
    size_t scratch_bytes, total_bytes;
    int aop, finds_winners, out_is_real;
    int table_count, result_count;
    const fm_table *tables;
    const fm_row_result *results;
} fm_stages;

#endif
