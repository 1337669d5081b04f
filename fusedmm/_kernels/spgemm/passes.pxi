# One product's passes, as its launcher calls them.

cdef enum:
    FILTERED_TASK_COST = 1 << 18  # little of such a task's result is kept
    REPORTS = 200


cdef class Multiplication:
    """This runs the passes of one sparse product.

    Call `prepare`, `count` if need be, and `read`. Then call `multiply`, or else `fill_buffers` and
    `copy_buffers`.
    """

    cdef Product p
    cdef Team team
    cdef readonly int64_t products
    cdef readonly object row_products, row_entries
    cdef int64_t most_products
    cdef list owners

    def __init__(self, A, B, mask, exclude, int64_t top_k, threshold, thread_limit):
        """Find each row's products, and cut tasks."""
        cdef Product* p = &self.p
        cdef int64_t row
        p.a, p.b, p.top_k, self.owners = matrix_of(A), matrix_of(B), top_k, [A, B, mask, exclude]
        p.has_threshold = threshold is not None
        p.threshold = threshold if p.has_threshold else -INFINITY
        p.reach = min(p.b.columns, p.b.edges)
        if mask is not None:
            p.mask = matrix_of(mask)
        if exclude is not None:
            p.exclude = matrix_of(exclude)
        self.row_products = np.empty(p.a.rows, np.int64)
        self.row_entries = np.empty(p.a.rows, np.int64)
        p.products = <int64_t*>data_of(self.row_products)
        p.entries = <int64_t*>data_of(self.row_entries)
        cdef Team team = team_for(p.a.edges // SURVEYED_ENTRIES_PER_THREAD, thread_limit)
        run_team(count_products, p, p.a.rows // SURVEYED_ROWS + 1, team)
        cdef int64_t total = 0, most = 0
        for row in range(p.a.rows):
            total, most = total + p.products[row], max(most, p.products[row])
        self.products, self.most_products = total, most
        total += p.a.edges + ROW_COST * p.a.rows
        keeps_little = top_k >= 0 or p.has_threshold or p.mask.rows
        most = FILTERED_TASK_COST if keeps_little else MOST_TASK_COST
        cdef int64_t cost = max(min(total // TARGET_TASKS, most), LEAST_TASK_COST)
        most = min(total // cost, p.a.rows) + 2
        p.cuts = <int64_t*>self.own(np.empty(3 * most, np.int64))
        p.rooms, p.counts = p.cuts + most, p.cuts + 2 * most
        cut_tasks(p, cost)
        self.team = team_for(p.tasks // TASKS_PER_THREAD, thread_limit)
        p.threads = self.team.threads

    def __dealloc__(self):
        cdef int64_t thread
        for thread in range(0 if self.p.buffers == NULL else self.p.threads):
            free(self.p.buffers[thread].indices)
            free(self.p.buffers[thread].values)
        free(self.p.buffers)

    cdef void* own(self, array) except NULL:
        self.owners.append(array)
        return data_of(array)

    @property
    def room(self):
        """This is the most entries that the result can have."""
        return self.p.room

    def fewest_entries(self, lengths):
        """Bound the result's entries from below, given B's rows' counts of distinct columns."""
        return fewest_entries(&self.p, <const int64_t*>data_of(lengths))

    def prepare(self, int64_t dense_from, dtype):
        """Make the threads' scratch, for values of a dtype of 4 bytes or more."""
        cdef Product* p = &self.p
        p.number, p.value_bytes = number_of(dtype), dtype.itemsize
        cdef size_t widest = max(p.value_bytes, <size_t>8)
        cdef int64_t most = min(self.most_products, p.reach)
        p.dense_from, p.sums_under_mask = dense_from, p.mask.rows and not dense_from
        p.dense_bytes = 8 * (p.b.columns // 2 + 16) if self.most_products >= dense_from else 0
        p.marks_bytes = 2 * p.dense_bytes if (p.mask.rows and dense_from) or p.exclude.rows else 0
        p.table_bytes = widest << table_bits(most) if dense_from else 0
        p.list_bytes = widest * (max(most, <int64_t>BATCH_ROOM) + 2 * GROUP)
        p.scratch_bytes = sizeof(Queue) + 128 + p.dense_bytes + p.marks_bytes + 2 * p.table_bytes
        p.scratch = <char*>self.own(np.zeros(p.threads * p.scratch_bytes, np.uint8))
        p.panel_bytes = PANEL_ROWS * widest * min(most, <int64_t>MOST_PANEL_COLUMNS) + 64
        p.lists = <char*>self.own(np.empty(p.threads * lists_bytes(p), np.uint8))

    def count(self):
        """Lower `room` to the columns that the rows reach."""
        cdef Product* p = &self.p
        run_team(count_task, p, p.tasks, self.team)
        p.room = sum([p.rooms[task] for task in range(p.tasks)])

    def saved_by_dots(self):
        """Count the products that dot products would save under the mask, once it is prepared."""
        cdef Product* p = &self.p
        cdef int64_t k, saved = 0
        if not p.sums_under_mask:
            return 0
        owner = np.zeros(p.b.columns + 1, np.int64)
        cdef int64_t* starts = <int64_t*>data_of(owner)
        with nogil:
            for k in range(p.b.edges):
                starts[index_at(p.b.indices, k) + 1] += 1
            for k in range(p.b.columns):
                starts[k + 1] += starts[k]
            for k in range(p.a.rows):
                saved += saved_by_dots(p, k, Indices(starts, True))
        return saved

    def read(self, a_values, B, b_values, by_column, bint sorts_indices):
        """Take the operands. B's indices have the result's dtype, and so have all values.

        `by_column` is None, or B's transpose, which is like B and has its values in its own order.
        """
        cdef Product* p = &self.p
        cdef int64_t row, start, end
        self.owners += [B, by_column]
        p.b, p.sorts_indices, p.is_double = matrix_of(B), sorts_indices, b_values.itemsize == 8
        p.a_values, p.b_values = self.own(a_values), self.own(b_values)
        if by_column is not None:
            p.by_column, p.by_column_values = matrix_of(by_column), data_of(by_column.data)
            p.spread_bytes = 8 * p.b.rows + 128
            for row in range(0 if p.mask.rows else p.a.rows):
                start, end = span(&p.a, row)
                p.most_terms = max(p.most_terms, <size_t>min(end - start, p.b.rows) + 8)
        if by_column is not None or p.sums_under_mask:
            p.column_sums_bytes = 8 * (p.b.columns + SWEPT)
            p.tables = <char*>self.own(np.zeros(p.threads * tables_bytes(p), np.uint8))

    def order_postings(self, ranked):
        """Order B's rows for pruning, unless a column's norm is not finite.

        `ranked` are B's rows, shortest first.
        """
        cdef Product* p = &self.p
        cdef Postings* postings = &p.postings
        ranks = np.empty_like(ranked)
        ranks[ranked] = np.arange(len(ranked))
        postings.ranked, postings.ranks = <int64_t*>self.own(ranked), <int64_t*>self.own(ranks)
        tails, squares = np.empty(p.b.edges, np.float32), np.zeros(2 * p.b.columns)
        postings.tails, postings.squares = <float*>data_of(tails), <double*>data_of(squares)
        if not run_team(build_postings, p, 1, team_for(1, None)):
            return
        postings.columns = self.own(np.empty(p.b.edges << 2 + p.b.indices.wide, np.uint8))
        postings.values = self.own(np.empty(p.b.edges << 2 + p.is_double, np.uint8))
        postings.levels = <uint8_t*>self.own(np.empty(p.b.edges, np.uint8))
        run_team(build_postings, p, p.b.rows // ORDERED_ROWS + 1, self.team)

    @property
    def is_ordered(self):
        return self.p.postings.levels != NULL

    def prune(self, double cutoff_share, bint has_first_round, Py_ssize_t sample=0):
        """Prune so from now on. Return the products that this saves on so many sampled rows."""
        cdef Product* p = &self.p
        p.cutoff_share, p.saved = cutoff_share, 0
        p.has_first_round = has_first_round and 0 < p.top_k <= MOST_RANKED
        if sample:
            run_team(try_pruning, p, sample, self.team)
        return p.saved

    cdef int run_tasks(self, Work work, report) except -1:
        """Run the tasks. `report`, unless None, is told now and then how many rows are done."""
        cdef Product* p = &self.p
        cdef int64_t step = p.tasks if report is None else max(p.tasks // REPORTS, 8 * p.threads)
        while p.next_task < p.tasks and p.buffered <= p.room:
            run_team(work, p, min(step, p.tasks - p.next_task), self.team)
            if report is not None:
                report(p.cuts[p.next_task])
        return 0

    def multiply(self, indptr, indices, values, report):
        """Fill the arrays from their start, and return whether the result fits.

        `indices` and `values` need one entry to spare. With that many over `room`, all results fit.
        """
        cdef Product* p = &self.p
        cdef int64_t task, most = 0
        p.indptr, p.indices, p.values = data_of(indptr), data_of(indices), data_of(values)
        p.capacity, p.next_task, p.has_overflowed = len(values) - 1, 0, False
        memset(p.indptr, 0, indptr.itemsize)
        for task in range(p.threads):
            memset(scratch_of(p, task).queue, 0, sizeof(Queue))
        for task in range(p.tasks):
            p.counts[task], most = -1, max(most, p.rooms[task])
        if p.threads > 1 or p.capacity < p.room:
            p.held_room = most + min(8 * most, <int64_t>SPARE_HELD)
            p.held = <char*>self.own(empty((p.threads, held_bytes(p)), np.dtype(np.uint8)))
        self.run_tasks(multiply_next_task, report)
        run_team(write_held, p, p.threads, team_for(1, None))
        return not p.has_overflowed

    def fill_buffers(self, int64_t room, report):
        """Multiply into per-thread buffers, and set `row_entries`.

        Return False if the result has over `room` entries, or if memory runs out.
        """
        cdef Product* p = &self.p
        p.room, p.buffers = room, <ThreadBuffer*>calloc(p.threads, sizeof(ThreadBuffer))
        if p.buffers == NULL:
            return False
        self.run_tasks(buffer_next_task, report)
        return p.buffered <= room

    def copy_buffers(self, indptr, indices, values):
        """Copy the buffers into the result, whose int64 `indptr` has been filled in."""
        cdef Product* p = &self.p
        p.indptr, p.indices, p.values = data_of(indptr), data_of(indices), data_of(values)
        run_team(copy_buffered_task, p, p.tasks, self.team)
