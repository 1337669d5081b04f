# Aligned memory, which a loop of calls reuses.
#
# The C library hands a large freed block back to the system, and to fault it in again can take
# longer than the product that fills it. So a few freed blocks are kept, if their size recurs.

cdef enum:
    HUGE_PAGE = 2 * 1024 * 1024
    HUGE_ARRAY = 4 * 1024 * 1024  # from this size NumPy asks for huge pages
    RECENT_SIZES = 32
    KEPT_BLOCKS = 8
    KEPT_BYTES = 256 * 1024 * 1024  # in all
    SMALLEST_KEPT = 64 * 1024


@cython.final
@cython.no_gc
cdef class Shelf:
    """This holds the blocks that nothing uses. Its methods allocate no object that could be
    collected, so none is entered again from a finalizer."""

    cdef list blocks  # the last freed is last
    cdef cnp.npy_intp recent_sizes[RECENT_SIZES]
    cdef size_t turn, kept_bytes

    def __cinit__(self):
        self.blocks = []

    cdef int shrink_to(self, Py_ssize_t count, Py_ssize_t size) except -1:
        while len(self.blocks) > count or <Py_ssize_t>self.kept_bytes > max(size, 0):
            self.kept_bytes -= len(self.blocks.pop(0))
        return 0

    @cython.critical_section
    cdef bint recurs(self, cnp.npy_intp size) except -1:
        """Tell whether this size was asked for lately. If not, free as much for it."""
        cdef int k
        for k in range(RECENT_SIZES):
            if self.recent_sizes[k] == size:
                return True
        self.recent_sizes[self.turn], self.turn = size, (self.turn + 1) % RECENT_SIZES
        self.shrink_to(KEPT_BLOCKS, self.kept_bytes - size)
        return False

    @cython.critical_section
    cdef cnp.ndarray take(self, cnp.npy_intp size):
        cdef Py_ssize_t place
        for place in range(len(self.blocks) - 1, -1, -1):
            if len(self.blocks[place]) == size:
                self.kept_bytes -= size
                return self.blocks.pop(place)
        return None

    @cython.critical_section
    cdef int put(self, cnp.ndarray block) except -1:
        self.blocks.append(block)
        self.kept_bytes += len(block)
        return self.shrink_to(KEPT_BLOCKS, KEPT_BYTES)


cdef Shelf shelf = Shelf()


@cython.final
@cython.no_gc
cdef class Loan:
    """This owns a block, and puts it on the shelf when the last array over it is freed."""

    cdef cnp.ndarray block
    cdef Shelf shelf

    def __dealloc__(self):
        if self.block is not None:
            self.shelf.put(self.block)


cdef object aligned_bytes(size_t size, char** memory):
    """Point `memory` at `size` aligned bytes, which live as long as the returned object."""
    cdef size_t alignment = HUGE_PAGE if size >= HUGE_ARRAY else CACHE_LINE
    cdef cnp.ndarray block = None
    cdef Loan loan = None
    cdef cnp.npy_intp padded = (size + 2 * alignment - 1) // alignment * alignment
    if padded >= SMALLEST_KEPT and shelf.recurs(padded) and padded <= KEPT_BYTES:
        loan, block = Loan.__new__(Loan), shelf.take(padded)
    if block is None:
        block = cnp.PyArray_EMPTY(1, &padded, cnp.NPY_UINT8, 0)
    memory[0] = cnp.PyArray_BYTES(block) + (-<uintptr_t>cnp.PyArray_BYTES(block)) % alignment
    if loan is None:
        return block
    loan.block, loan.shelf = block, shelf
    return loan
