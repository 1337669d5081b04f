# Words that several threads share. All but `peek` and `poke` are sequentially consistent.

from libc.stdint cimport int64_t

cdef extern from * nogil:
    """
    #define fm_peek(word) __atomic_load_n(word, __ATOMIC_RELAXED)
    #define fm_poke(word, value) __atomic_store_n(word, value, __ATOMIC_RELAXED)
    #define fm_atomic_load(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
    #define fm_atomic_store(word, value) __atomic_store_n(word, value, __ATOMIC_SEQ_CST)
    #define fm_atomic_add(word, value) __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST)
    #define fm_replace(word, old, value) __sync_bool_compare_and_swap(word, old, value)
    """
    int64_t peek "fm_peek" (const int64_t* word)
    void poke "fm_poke" (int64_t* word, int64_t value)
    int64_t atomic_load "fm_atomic_load" (const int64_t* word)
    void atomic_store "fm_atomic_store" (int64_t* word, int64_t value)
    int64_t atomic_add "fm_atomic_add" (int64_t* word, int64_t value)  # gives the old value
    bint replace "fm_replace" (int64_t* word, int64_t old, int64_t value)  # if it is `old`
