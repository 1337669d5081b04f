# Under a threshold, nothing bounds the result but the whole product. So each thread piles up its
# tasks' entries in memory that grows, and the result is allocated once their count is known.

cdef inline bint pile_up(
    Pile* pile, int64_t count, const index* indices, const real* values
) noexcept nogil:
    cdef void* grown
    if pile.count + count >= pile.room:
        pile.room = (pile.count + count) * 5 // 4 + 4096
        if (grown := realloc(pile.indices, pile.room * sizeof(index))) == NULL:
            return False
        pile.indices = <char*>grown
        if (grown := realloc(pile.values, pile.room * sizeof(real))) == NULL:
            return False
        pile.values = <char*>grown
    memcpy(<index*>pile.indices + pile.count, indices, count * sizeof(index))
    memcpy(<real*>pile.values + pile.count, values, count * sizeof(real))
    pile.count += count
    return True


cdef bint pile_next_task(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    """It fails if memory runs out, or if the result outgrows `room`."""
    cdef Product* p = <Product*>context
    cdef int64_t task = atomic_add(&p.next_task, 1)
    if peek(&p.piled) > p.room:
        return False
    p.rooms[task] = p.piles[thread].count * p.threads + thread
    p.counts[task] = multiply_task(p, task, scratch_of(p, thread), NULL, NULL, 0)
    atomic_add(&p.piled, p.room + 1 if p.counts[task] < 0 else p.counts[task])
    return True


cdef bint unpile_task(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef const Product* p = <const Product*>context
    cdef const Pile* pile = p.piles + p.rooms[task] % p.threads
    cdef size_t index_size = 4 << p.b.indices.wide, value_size = 4 << p.is_double
    cdef int64_t start = p.rooms[task] // p.threads, count = p.counts[task]
    cdef int64_t place = (<const int64_t*>p.indptr)[p.cuts[task]]
    if count:
        memcpy(<char*>p.indices + place * index_size, pile.indices + start * index_size,
               count * index_size)
        memcpy(<char*>p.values + place * value_size, pile.values + start * value_size,
               count * value_size)
    return True
