# Cython's view of vector.h. The C compiler fixes the true size of each type.

from libc.stdint cimport int32_t, uint16_t, uint32_t

cdef extern from "simd/vector.h" nogil:
    ctypedef float real "fm_real"
    ctypedef unsigned int word "fm_word"
    ctypedef struct element "fm_element":
        pass
    ctypedef struct out_element "fm_out_element":
        pass
    ctypedef struct vec "fm_vec":
        pass
    ctypedef struct mask "fm_bits":
        pass
    ctypedef struct row_lanes "fm_row_lanes":
        pass

    enum:
        LANES "FM_LANES"
        VECTOR_BYTES "FM_VECTOR_BYTES"
        MASKED_STEP "FM_MASKED_STEP"
    const bint STORES_REALS "(sizeof(fm_element) == sizeof(fm_real))"
    const bint WIDENS "(FM_ELEMENT == FM_WIDENED)"
    const bint LOADS_HALVES "FM_LOADS_HALVES"
    const bint IS_BIG_ENDIAN "(__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__)"
    const real LOWEST "FM_LOWEST"
    const real LOG2_E "(fm_real)FM_LOG2_E"

    vec splat "fm_splat" (real value)
    real lane_of "fm_lane_of" (vec a, int lane)
    vec add "fm_add" (vec a, vec b)
    vec sub "fm_sub" (vec a, vec b)
    vec mul "fm_mul" (vec a, vec b)
    vec div "fm_div" (vec a, vec b)
    vec neg "fm_neg" (vec a)
    vec fma "fm_fma" (vec a, vec b, vec c)
    vec sqrt "fm_sqrt" (vec a)
    vec maximum "fm_max" (vec a, vec b)
    vec minimum "fm_min" (vec a, vec b)
    vec if_above "fm_if_above" (vec a, vec b)
    vec clamp "fm_clamp" (vec a, real low, real high)
    vec totals "fm_totals" (const vec* vectors)
    vec half_totals "fm_half_totals" (const vec* vectors)
    vec swap "fm_swap" (vec a, int distance)

    mask positive "fm_positive" (vec a)
    mask same_bits "fm_same_bits" (vec a, vec b)
    mask beats "fm_beats" (vec a, vec b)
    mask nonzero "fm_nonzero" (vec a)
    mask first_lanes "fm_first_lanes" (int count)
    mask last_lanes "fm_last_lanes" (int count)
    vec keep "fm_keep" (mask lanes, vec a)
    vec drop "fm_drop" (mask lanes, vec a)
    vec select "fm_select" (mask lanes, vec a, vec b)

    void prefetch "fm_prefetch" (const void* address)
    bint likely "fm_likely" (bint condition)
    const void* opaque "fm_opaque" (const void* address)
    vec in_register "fm_in_register" (vec a)
    void consume "fm_consume" (vec a)
    vec load "fm_load" (const real* source)
    vec load_halves "fm_load_halves" (const real* low, const real* high)
    void store_halves "fm_store_halves" (real* low, real* high, vec a)
    mask load_mask "fm_load_mask" (const real* source)
    vec load_floats "fm_load_floats" (const float* source)
    vec load_first "fm_load_first" (const real* source, int count)
    void store "fm_store" (real* target, vec a)
    void store_first "fm_store_first" (real* target, vec a, int count)
    vec gather "fm_gather" (const char** addresses)
    vec gather_narrow "fm_gather_narrow" (const real* x, const uint32_t* indices)
    vec gather_short "fm_gather_short" (const real* x, const uint16_t* indices)
    vec read "fm_read" (const element* source)
    vec read_first "fm_read_first" (const element* source, int count)
    void write "fm_write" (out_element* target, vec a)
    void write_first "fm_write_first" (out_element* target, vec a, int count)
    float from_float16 "fm_from_float16" (uint16_t stored)
    float from_bfloat16 "fm_from_bfloat16" (uint16_t stored)

    vec evens "fm_evens" (vec a, vec b)
    vec odds "fm_odds" (vec a, vec b)
    vec pair_sums "fm_pair_sums" (vec a, vec b)
    vec spread "fm_spread" (vec a, int padded)
    vec gather_rows "fm_gather_rows" (const real* y, const int32_t* offsets, int padded, int width)
    vec repeat_row "fm_repeat_row" (const real* row, int padded, int width)
    row_lanes lanes_of "fm_lanes_of" (int width)
    vec load_row "fm_load_row" (const real* row, int padded, row_lanes lanes)
    void store_row "fm_store_row" (real* row, vec a, int padded, int width, row_lanes lanes)
    const word* first_flags "fm_first_flags" (size_t count)
    vec fma_if "fm_fma_if" (const word* flag, vec a, vec b, vec c)
    vec load_step "fm_load_step" (const real* source)
    vec gather_step "fm_gather_step" (const real* x, const size_t* indices)
    real step_total "fm_step_total" (vec a)
    void store_row_sum "fm_store_row_sum" (real* row, vec a, int padded, int width)

    vec exp "fm_exp" (vec a)
    vec exp_of_negative "fm_exp_of_negative" (vec a)
    vec rough_power "fm_rough_power" (vec a, real b)
    vec tanh "fm_tanh" (vec a)
    vec sigmoid_of_minus "fm_sigmoid_of_minus" (vec a)
    vec log2_one_plus "fm_log2_one_plus" (vec a)

cdef extern from "simd/scalar.h" nogil:
    Py_ssize_t word_in_register "fm_word_in_register" (Py_ssize_t word)


cdef inline Py_ssize_t vectors_in(Py_ssize_t elements) noexcept nogil:
    return <size_t>(elements + LANES - 1) // LANES
