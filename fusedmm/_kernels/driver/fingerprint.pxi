# A hash of an array's bytes that keeps up with the memory, to notice that a graph has changed.

cdef enum:
    HASHED_ITEM_BYTES = 262144
    HASH_CHAINS = 8

cdef struct Hashing:
    const char* data
    Py_ssize_t size
    uint64_t* hashes


cdef inline uint64_t absorb(uint64_t state, uint64_t word) noexcept nogil:
    """Mix a word into the state, one-to-one in either, so that a single changed word shows."""
    state = (state ^ word) * GOLDEN_RATIO
    return state ^ state >> 32


cdef bint hash_item(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Hashing* hashing = <const Hashing*>context
    cdef const char* data = hashing.data + item * HASHED_ITEM_BYTES
    cdef Py_ssize_t k, left = min(hashing.size - item * HASHED_ITEM_BYTES, HASHED_ITEM_BYTES)
    cdef uint64_t chains[HASH_CHAINS]
    cdef uint64_t word, total = 0
    for k in range(HASH_CHAINS):
        chains[k] = k + 1
    while left >= 8 * HASH_CHAINS:
        for k in range(HASH_CHAINS):
            memcpy(&word, data + 8 * k, 8)
            chains[k] = absorb(chains[k], word)
        data += 8 * HASH_CHAINS
        left -= 8 * HASH_CHAINS
    for k in range(HASH_CHAINS):
        total = split_mix(total, chains[k])
    for k in range(left):
        total = split_mix(total, <unsigned char>data[k])
    hashing.hashes[item] = total
    return True


def fingerprint(cnp.ndarray array, thread_limit):
    """Return a value that is equal for arrays with the same dtype, shape, strides and bytes."""
    cdef cnp.ndarray flat = np.ascontiguousarray(array.ravel("K"))
    cdef Py_ssize_t items = flat.nbytes // HASHED_ITEM_BYTES + 1
    cdef cnp.ndarray hashes = np.empty(items, np.uint64)
    cdef Hashing hashing
    hashing.data, hashing.size = cnp.PyArray_BYTES(flat), flat.nbytes
    hashing.hashes = <uint64_t*>cnp.PyArray_DATA(hashes)
    run_team(hash_item, &hashing, items, team_for(items // 2, thread_limit))
    return array.dtype, (<object>array).shape, (<object>array).strides, hashes.tobytes()
