# What each member of the vector, scalar and message stages computes.

cdef inline vec vector_op(int vop, vec x, vec y) noexcept nogil:
    if vop == V_ROW:
        return x
    if vop == V_COL:
        return y
    if vop == V_ADD:
        return add(x, y)
    if vop == V_SUB:
        return sub(x, y)
    if vop == V_RSUB:
        return sub(y, x)
    if vop == V_MUL:
        return mul(x, y)
    if vop == V_MAX:
        return maximum(x, y)
    return minimum(x, y)


cdef inline vec reciprocal_or_zero(vec s) noexcept nogil:
    return keep(nonzero(s), div(splat(1), s))


cdef inline vec leaky_slope(vec s, vec slope) noexcept nogil:
    return select(positive(s), splat(1), slope)


cdef inline vec scalar_op(int sop, vec s) noexcept nogil:
    if sop == S_IDENTITY:
        return s
    if sop == S_SIGMOID:
        return sigmoid_of_minus(neg(s))
    if sop == S_ONE_MINUS_SIGMOID:
        return sigmoid_of_minus(s)
    if sop == S_RELU:
        return if_above(splat(0), s)
    if sop == S_LEAKY_RELU:
        return if_above(mul(splat(<real>0.2), s), s)
    if sop == S_TANH:
        return tanh(s)
    if sop == S_EXP:
        return exp(s)
    if sop == S_STUDENT_T:
        return div(splat(-2), add(splat(1), s))
    if sop == S_FR:
        return add(splat(1), reciprocal_or_zero(s))
    if sop == S_LINLOG:
        return log2_one_plus(sqrt(s))
    return add(sqrt(s), reciprocal_or_zero(s))


cdef inline vec message_op(int mop, vec h, vec t, vec y) noexcept nogil:
    if mop == M_NONE:
        return h
    if mop == M_MUL_COL:
        return mul(h, y)
    if mop == M_MUL_VEC:
        return mul(h, t)
    return add(h, t)


cdef inline void map_as(int sop, vec* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(count):
        values[k] = scalar_op(sop, values[k])


cdef inline void map_scalar_op(int sop, vec* values, Py_ssize_t count) noexcept nogil:
    """Apply a member known only at run time, choosing it once for all the vectors."""
    if sop == S_SIGMOID:
        map_as(S_SIGMOID, values, count)
    elif sop == S_ONE_MINUS_SIGMOID:
        map_as(S_ONE_MINUS_SIGMOID, values, count)
    elif sop == S_RELU:
        map_as(S_RELU, values, count)
    elif sop == S_LEAKY_RELU:
        map_as(S_LEAKY_RELU, values, count)
    elif sop == S_TANH:
        map_as(S_TANH, values, count)
    elif sop == S_EXP:
        map_as(S_EXP, values, count)
    elif sop == S_STUDENT_T:
        map_as(S_STUDENT_T, values, count)
    elif sop == S_FR:
        map_as(S_FR, values, count)
    elif sop == S_LINLOG:
        map_as(S_LINLOG, values, count)
    elif sop == S_FORCEATLAS:
        map_as(S_FORCEATLAS, values, count)
