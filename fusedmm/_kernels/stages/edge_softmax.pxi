# The softmax of given scores, and its gradient. No weight can be written before its whole row has
# been seen, and a row may be split among threads, so each takes two runs.

cdef bint run_softmax(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Set edge_out to softmax(values), as elements, by the attention kernel's statistics."""
    cdef Frame* frame = start_frame(job, task, scratch)
    cdef Block* block = &frame.block
    cdef real* weights = frame.tables[0]
    while advance(frame):
        read_table(job, block, weights)
        recall_weights(job, block, saved_rows(frame), weights, frame.tables[1])
        write_table(job, block, weights, as_paired(job).edge_out, False)
    return frame.is_sound


cdef bint run_softmax_gradient(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Differentiate the softmax whose weights are values, given their gradients in second.values.

    The first run gives out, each row's mean gradient. With that as the means, the second gives
    edge_out, the gradient of the scores, as elements.
    """
    cdef Frame* frame = start_frame(job, task, scratch)
    cdef Block* block = &frame.block
    cdef real* weights = frame.tables[0]
    cdef vec* gradients = <vec*>frame.tables[1]
    cdef vec* means = <vec*>frame.tables[2]
    cdef Py_ssize_t k, vectors
    frame.saved = as_attention(job).means
    while advance(frame):
        vectors = table_vectors(job, block)
        read_table(job, block, weights)
        read_table(second_of(job), block, <real*>gradients)
        if job.out.data != NULL:
            multiply_tables(weights, <real*>gradients, vectors)
            sum_table_by_row(job, turn_to(frame, FIRST, False), weights)
            continue
        gather_table(job, block, saved_rows(frame), 0, True, <real*>means)
        for k in range(vectors):
            gradients[k] = sub(gradients[k], means[k])
        multiply_tables(weights, <real*>gradients, vectors)
        write_table(job, block, weights, as_paired(job).edge_out, False)
    return frame.is_sound
