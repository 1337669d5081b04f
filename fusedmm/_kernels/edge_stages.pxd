from libc.stdint cimport int64_t


cdef extern from "edge_stages.h" nogil:
    enum:
        FM_SPARE_EDGES

    ctypedef struct fm_rows:
        char* data
        Py_ssize_t stride

    ctypedef enum fm_table_kind:
        FM_COLUMN_TABLE, FM_ROW_TABLE, FM_EDGE_TABLE, FM_VALUE_TABLE, FM_ID_TABLE

    ctypedef struct fm_table:
        fm_table_kind kind
        int operand

    ctypedef struct fm_block:
        const fm_rows* operands
        const void** tables
        const int* stops
        Py_ssize_t edges, rows, is_open, ahead
        int64_t first_row, earlier_edges
        void* carry
        void* totals
        char* scratch
        void (*softmax)(const fm_block*) noexcept nogil
        void* scores
        void* weights

    ctypedef struct fm_row_result:
        int operand
        Py_ssize_t width, carry_at

    ctypedef struct fm_stages:
        int (*run)(const fm_block*) noexcept nogil
        Py_ssize_t block_edges, ahead, work, carry_width, heads
        size_t scratch_bytes, total_bytes
        int aop, finds_winners, out_is_real, table_count, result_count
        const fm_table* tables
        const fm_row_result* results
