# The gradients of the named patterns, whose message is h(x · y) y or ±h(|y - x|²) (y - x).
#
# The gradient of x is out + second.out: what flows through the score, and what flows through the
# message's vector. edge_out is the gradient of the values. On the transpose x and y are swapped.
# The result's gradient is second.x on the matrix and second.y on the transpose; the second's
# other operand is Y.

cdef inline vec times_derivative(int sop, vec s, vec factor) noexcept nogil:
    """Return factor * h'(s), multiplied in an order that overflows no sooner than the result."""
    cdef vec slope, inverse = reciprocal_or_zero(s)
    cdef vec root_slope = reciprocal_or_zero(mul(splat(2), sqrt(s)))
    if sop == S_IDENTITY:
        return factor
    if sop == S_SIGMOID or sop == S_ONE_MINUS_SIGMOID:
        slope = mul(sigmoid_of_minus(s), sigmoid_of_minus(neg(s)))
        return mul(factor, slope if sop == S_SIGMOID else neg(slope))
    if sop == S_STUDENT_T:
        inverse = div(splat(1), add(splat(1), s))
        return mul(mul(factor, inverse), add(inverse, inverse))
    if sop == S_LINLOG:
        return mul(mul(factor, root_slope), div(splat(LOG2_E), add(splat(1), sqrt(s))))
    slope = neg(mul(mul(factor, inverse), inverse))
    return slope if sop == S_FR else fma(factor, root_slope, slope)


cdef bint run_pattern_gradient(const Job* job, const Task* task, char* scratch) noexcept nogil:
    cdef Frame* frame = start_frame(job, task, scratch)
    cdef Block* block = &frame.block
    cdef const Job* second = second_of(job)
    cdef bint is_transposed = as_paired(job).is_transposed
    cdef Rows edge_out = as_paired(job).edge_out
    cdef vec* s = <vec*>frame.tables[0]
    cdef vec* h = <vec*>frame.tables[1]
    cdef vec* g = <vec*>frame.tables[2]  # the result's gradient, dotted with the message's vector
    cdef vec* w = <vec*>frame.tables[3]
    cdef bint is_product = job.vop == V_MUL
    cdef real sign = -1 if job.vop == V_SUB else 1
    cdef real own_sign = sign if is_product or is_transposed else -sign
    cdef const char** gradient_rows
    cdef Py_ssize_t k, vectors
    while advance(frame):
        vectors = vectors_in(block.edges)
        reduce_block(job, turn_to(frame, FIRST, True), <real*>s)
        memcpy(h, s, vectors * sizeof(vec))
        map_scalar_op(job.sop, h, vectors)
        gradient_rows = neighbours(frame, SECOND) if is_transposed else own_rows(frame, second.x)
        if is_product:
            reduce_block(second, turn_to(frame, SECOND, is_transposed), <real*>g)
        else:
            score_any_heads(PROJECTION, job, turn_to(frame, FIRST, False), gradient_rows, <real*>g)

        if edge_out.data != NULL:
            for k in range(vectors):
                w[k] = mul(mul(h[k], g[k]), splat(sign))
            write_table(job, block, <real*>w, edge_out, True)
        if job.values.data != NULL:
            read_table(job, block, <real*>w)
        for k in range(vectors):
            w[k] = splat(own_sign) if job.values.data == NULL else mul(w[k], splat(own_sign))
            h[k] = mul(h[k], w[k])
            g[k] = mul(g[k] if is_product else add(g[k], g[k]), w[k])
            g[k] = times_derivative(job.sop, s[k], g[k])

        if job.out.data != NULL:
            turn_to(frame, FIRST, False).weights = <real*>g
            if is_product:
                aggregate_weighted_cols(job, block)
            else:
                sum_weighted_differences(job, block)
        if second.out.data != NULL:
            turn_to(frame, SECOND, False).weights = <real*>h
            block.y_rows = gradient_rows
            sum_weighted_cols(second, block)
    return frame.is_sound
