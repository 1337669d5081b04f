# Counter-based random numbers: a draw depends on its seed and its number, not on who makes it.

from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef inline uint64_t split_mix(uint64_t seed, uint64_t counter) noexcept nogil:
    """Return output number `counter` of the SplitMix64 generator."""
    cdef uint64_t z = seed + (counter + 1) * 0x9E3779B97F4A7C15ULL
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ z >> 27) * 0x94D049BB133111EBULL
    return z ^ z >> 31


cdef inline uint32_t mix_word(uint32_t z) noexcept nogil:
    """Apply MurmurHash3's finaliser, which vectorises."""
    z = (z ^ z >> 16) * 0x85EBCA6BU
    z = (z ^ z >> 13) * 0xC2B2AE35U
    return z ^ z >> 16


cdef inline uint32_t dropout_draw(uint32_t edge, uint32_t seed, uint32_t place) noexcept nogil:
    """Draw a number under 2 ** 23. An edge function's dropout draws the same, so either may run."""
    return mix_word(mix_word(edge + seed * 0x9E3779B9U) + place * 0x9E3779B9U) >> 9


cdef inline uint64_t below(uint64_t limit, uint64_t drawn) noexcept nogil:
    """Turn a draw into a number under `limit`, or 0 if that is 0, without a division."""
    return <uint64_t>((drawn >> 11) * 1.1102230246251565e-16 * limit)  # 2 ** -53


cdef inline double fraction(uint64_t drawn) noexcept nogil:
    """Turn a draw into a number above 0 and at most 1."""
    return ((drawn >> 11) + 1) * 1.1102230246251565e-16


cdef inline int64_t place_of(const double* running, int64_t size, uint64_t drawn) noexcept nogil:
    """Turn a draw into a place chosen by weight, given the sum of the weights up to each."""
    cdef double mark = fraction(drawn) * running[size - 1]
    cdef int64_t middle, low = 0, high = size - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if running[middle] >= mark else (middle + 1, high)
    return low
