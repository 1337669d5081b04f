# Cuts the features into tiles that fit the registers. A tile's count of vectors reaches its
# kernel as a constant, so the compiler unrolls the loops over them and keeps them in registers.
#
# A width that is no multiple of the lanes ends in a vector that overlaps the one before it.
# Only a width under one vector, a narrow tile, needs partial loads.

cdef enum:
    MAX_TILE = 16
    SHORT_LOOP = 8  # vectors; up to here the common kernels get a second loop, without prefetching

cdef struct Tile:
    Py_ssize_t start  # first feature
    Py_ssize_t width  # features
    int vectors
    bint narrow

ctypedef void (*TileKernel)(const Job*, Block*, Tile, int, int) noexcept nogil


cdef inline Py_ssize_t offset_of(Tile tile, int k) noexcept nogil:
    if k < tile.vectors - 1 or tile.narrow:
        return k * LANES
    return tile.width - LANES


cdef inline vec read_tile(const element* row, Tile tile, int k) noexcept nogil:
    if tile.narrow:
        return read_first(row, <int>tile.width)
    return read(row + offset_of(tile, k))


cdef inline vec load_tile(const real* row, Tile tile, int k) noexcept nogil:
    if tile.narrow:
        return load_first(row, <int>tile.width)
    return load(row + offset_of(tile, k))


cdef inline void store_tile(real* row, Tile tile, int k, vec a) noexcept nogil:
    if tile.narrow:
        store_first(row, a, <int>tile.width)
    else:
        store(row + offset_of(tile, k), a)


cdef inline Tile whole_vector(Py_ssize_t start) noexcept nogil:
    return Tile(start, LANES, 1, False)


cdef inline Tile vector_at(Py_ssize_t start, Py_ssize_t width) noexcept nogil:
    """Return a tile of one vector, which is narrow at the end of a row."""
    return Tile(start, min(width - start, <Py_ssize_t>LANES), 1, width - start < LANES)


cdef inline void write_tile(out_element* row, Tile tile, int k, vec a) noexcept nogil:
    if tile.narrow:
        write_first(row, a, <int>tile.width)
    else:
        write(row + offset_of(tile, k), a)


cdef inline const element* tile_of(const char* row, Tile tile) noexcept nogil:
    return <const element*>opaque(<const element*>row + tile.start)


cdef inline void prefetch_tile(const char* row, Tile tile, bint front, bint back) noexcept nogil:
    """Fetch either half of the tile. Two stages that take one each keep the memory busy in both."""
    cdef const char* start = <const char*>tile_of(row, tile)
    cdef int line, size = tile.vectors * LANES * sizeof(element)
    cdef int lines = (size + CACHE_LINE - 1) // CACHE_LINE
    if likely(front):
        for line in range((lines + 1) // 2):
            prefetch(start + line * CACHE_LINE)
    if likely(back):
        for line in range((lines + 1) // 2, lines):
            prefetch(start + line * CACHE_LINE)
        prefetch(start + tile.width * sizeof(element) - 1)  # an unaligned row ends in one more line


cdef inline void prefetch_row(const char* row, Py_ssize_t size) noexcept nogil:
    cdef const char* last = row + size - 1
    while row < last:
        prefetch(row)
        row += CACHE_LINE
    prefetch(last)


cdef inline bint run_tile_if(
    int vectors, TileKernel kernel, int most, const Job* job, Block* block, Tile tile, int a, int b
) noexcept nogil:
    if vectors > most or tile.vectors != vectors:
        return False
    kernel(job, block, Tile(tile.start, tile.width, vectors, False), a, b)
    return True


cdef inline bint run_tile_among_four(
    int fewest, TileKernel kernel, int most, const Job* job, Block* block, Tile tile, int a, int b
) noexcept nogil:
    return (
        run_tile_if(fewest + 3, kernel, most, job, block, tile, a, b)
        or run_tile_if(fewest + 2, kernel, most, job, block, tile, a, b)
        or run_tile_if(fewest + 1, kernel, most, job, block, tile, a, b)
        or run_tile_if(fewest, kernel, most, job, block, tile, a, b)
    )


cdef inline void each_tile(
    TileKernel kernel, int most, const Job* job, Block* block, int a, int b
) noexcept nogil:
    """Run `kernel` over the features, in tiles of at most `most` vectors (3 to MAX_TILE).

    `kernel`, `most` and the kernel's own options `a` and `b` must be constants.
    """
    cdef Py_ssize_t left = vectors_in(job.width)
    cdef Tile tile = Tile(0, job.width, 1, False)
    if job.width < LANES:
        kernel(job, block, Tile(tile.start, tile.width, 1, True), a, b)
        return
    while left:
        # Halving the last two tiles keeps an overlapping vector in its neighbour's tile.
        tile.vectors = <int>(left if left <= most else left // 2 if left < 2 * most else most)
        tile.width = min(<Py_ssize_t>tile.vectors * LANES, job.width - tile.start)
        if tile.vectors <= 4:
            run_tile_among_four(1, kernel, most, job, block, tile, a, b)
        elif tile.vectors <= 8:
            run_tile_among_four(5, kernel, most, job, block, tile, a, b)
        elif tile.vectors <= 12:
            run_tile_among_four(9, kernel, most, job, block, tile, a, b)
        else:
            run_tile_among_four(13, kernel, most, job, block, tile, a, b)
        tile.start += tile.width
        left -= tile.vectors
