"""Force2Vec's epochs run here without the GIL, in batches of consecutive vertices.

Each batch takes two parallel loops. First the ROWS kernel sums the attraction into a buffer, while
nothing moves. Then the STEP kernel adds the repulsion from a copy of the negatives, and moves each
vertex.
"""

from libc.math cimport pow
from libc.stdint cimport INT32_MAX, int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from .._driver cimport (
    Run, aligned_bytes, assign_partials, combine_split_rows, data_of, matrix_of, run_task,
    set_operands, start_run,
)
from .._runtime cimport (
    Team, nanoseconds, parallel_for, raise_if_interrupted, release_threads, reserve_threads,
    team_for,
)
from ..draws cimport below, place_of, split_mix
from ..job cimport Indices, Job, Matrix, StepJob, Task, index_at
from ..schedule cimport ROW_COST, cut_tasks, most_tasks, smallest_cost

import numpy as np

cdef enum:
    BATCH_TASKS = 64
    STEP_TASK_ELEMENTS = 16384
    BATCH_ELEMENTS_PER_THREAD = 65536

cdef struct Walks:
    Run run
    Matrix graph
    const double* running  # the sum of a row's weights up to each edge; or NULL
    int64_t* visits  # the batch's part of the walks' indices
    int64_t first_edge, length
    uint64_t seed


cdef bint walk_then_run(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    """Draw a task's walks, and run it. The walks advance together, so cache misses overlap."""
    cdef const Walks* walks = <const Walks*>context
    cdef const Task* task = walks.run.tasks + item
    cdef Matrix graph = walks.graph
    cdef Indices starts = walks.run.job.matrix.indptr
    cdef int64_t step, row, edge, at, first, degree
    cdef uint64_t drawn
    for step in range(walks.length):
        for row in range(task.first_row, task.end_row):
            edge = index_at(starts, row) + step
            if edge >= index_at(starts, row + 1):
                continue
            at = walks.visits[edge - walks.first_edge - 1] if step else row
            if index_at(graph.indptr, at) == index_at(graph.indptr, at + 1):
                at = row  # a dead end: start again
            first = index_at(graph.indptr, at)
            degree = index_at(graph.indptr, at + 1) - first
            if first < 0 or degree <= 0 or degree > graph.edges - first:
                return False
            drawn = split_mix(walks.seed, edge)
            if walks.running:
                at = index_at(graph.indices, first + place_of(walks.running + first, degree, drawn))
            else:
                at = index_at(graph.indices, first + below(degree, drawn))
            if not 0 <= at < graph.rows:
                return False
            walks.visits[edge - walks.first_edge] = at
    return run_task(<void*>&walks.run, item, thread)


cdef inline char* shifted_back(const void* address, int64_t size) noexcept nogil:
    """Offset a batch's buffer so that it can be indexed as if it were the whole graph's."""
    return <char*>(<uintptr_t>address - size)


cdef class Training:
    """This trains the float32 array Z in place, for as long as each call of `advance` allows.

    The caller has checked everything. With `walk_starts`, an int64 indptr whose rows are empty or
    equally long, those rows are filled with random walks in each epoch, and take the graph's place.
    `weights` are None, or float32 in CSR's order; for walks, their running sums in each row.
    """

    cdef readonly int64_t epoch
    cdef int64_t row, batch_size, step_rows
    cdef double first_rate, decay
    cdef uint64_t seed
    cdef Team team
    cdef Py_ssize_t most_tasks
    cdef Job attraction
    cdef StepJob motion
    cdef Walks walks
    cdef Run moving
    cdef char* forces
    cdef char* partials
    cdef list owners

    def __init__(
        self, kernels, structure, weights, walk_starts, tuple stages, Z, settings, uint64_t seed,
        thread_limit,
    ):
        cdef Job* job = &self.attraction
        cdef int64_t batch_size = min(settings.batch_size, len(Z))
        negatives = settings.negatives
        self.batch_size, self.seed = batch_size, seed
        self.first_rate, self.decay = settings.step, settings.decay
        self.owners = [structure, weights, walk_starts, Z]
        self.walks.graph = job.matrix = matrix_of(structure)
        job.heads = 1
        job.vop, job.rop, job.sop, job.mop, job.aop = stages
        set_operands(job, Z, Z, weights if walk_starts is None else None, Z, None)
        if walk_starts is not None:
            self.walks.running = <const double*>data_of(weights)
            job.matrix.indptr = Indices(data_of(walk_starts), True)
            job.matrix.edges = walk_starts[len(Z)]
            job.matrix.indices.wide = True
            self.walks.length = np.diff(walk_starts).max()
            self.walks.visits = <int64_t*>self.allocate(batch_size * <object>self.walks.length, 8)
        self.motion.job = job[0]
        self.motion.job.values.data, self.motion.job.prefetches = NULL, False
        self.motion.job.y.data = self.allocate(negatives, job.y.stride)
        self.motion.negatives = negatives
        self.motion.has_set_steps = settings.has_set_steps
        self.forces = self.allocate(batch_size, job.out.stride)

        pairs = batch_size * (job.matrix.edges / <double>len(Z) + negatives + ROW_COST)
        useful = int(pairs * max(job.width, 16) / BATCH_ELEMENTS_PER_THREAD)
        self.team = team_for(min(useful, INT32_MAX), thread_limit)
        self.most_tasks = most_tasks(BATCH_TASKS, 1)
        self.step_rows = max(
            STEP_TASK_ELEMENTS // (max(job.width, 16) * (negatives + 1)) + 1,
            batch_size // self.most_tasks + 1,
        )
        self.owners += [
            start_run(&self.walks.run, kernels.ROWS, job, self.team.threads, self.most_tasks),
            start_run(
                &self.moving, kernels.STEP, &self.motion.job, self.team.threads, self.most_tasks
            ),
        ]
        self.partials = self.allocate(self.most_tasks, self.walks.run.kernel.partial_bytes(job))

    cdef char* allocate(self, items, size) except NULL:
        cdef char* memory
        if items * size >= 2**62:
            raise MemoryError(f"cannot allocate {items * size} bytes")
        self.owners.append(aligned_bytes(items * size, &memory))
        return memory

    cdef bint attract(self, int64_t end, uint64_t seed) noexcept nogil:
        """Sum the attraction on the batch's vertices into `forces`."""
        cdef Job* job = &self.attraction
        cdef Run* run = &self.walks.run
        cdef Matrix batch = job.matrix
        cdef int64_t first_edge = index_at(batch.indptr, self.row)
        batch.rows, batch.edges = end, index_at(batch.indptr, end)
        if not 0 <= first_edge <= batch.edges <= job.matrix.edges:
            return False
        cdef int64_t total = batch.edges - first_edge + ROW_COST * (end - self.row)
        cdef int64_t cost = max(smallest_cost(2 * job.width), total // BATCH_TASKS + 1)
        cost = max(cost, self.walks.length)  # a walk is never split
        cdef Py_ssize_t count = cut_tasks(
            &batch, self.row, first_edge, cost, run.tasks, self.most_tasks
        )
        if count < 0:
            return False
        assign_partials(run.tasks, count, self.partials, run.kernel.partial_bytes(job))
        job.out.data = shifted_back(self.forces, self.row * job.out.stride)
        if self.walks.visits != NULL:
            self.walks.first_edge, self.walks.seed = first_edge, seed
            job.matrix.indices.data = shifted_back(self.walks.visits, 8 * first_edge)
            return parallel_for(walk_then_run, &self.walks, count, self.team)
        if not parallel_for(run_task, run, count, self.team):
            return False
        combine_split_rows(run, count)
        return True

    cdef bint move(self, int64_t end, uint64_t seed) noexcept nogil:
        """Draw the batch's negatives, add their repulsion, and move its vertices."""
        cdef Job* job = &self.motion.job
        cdef Py_ssize_t k, count = 0, size = job.x.stride
        cdef int64_t row = self.row
        for k in range(self.motion.negatives):
            memcpy(job.y.data + k * size,
                   job.x.data + below(job.matrix.rows, split_mix(seed, k)) * size, size)
        while row < end:
            self.moving.tasks[count] = Task(
                row, min(row + self.step_rows, end), 0, 0, False, NULL, count
            )
            row += self.step_rows
            count += 1
        job.out = self.attraction.out
        self.motion.learning_rate = self.first_rate * pow(self.decay, <double>self.epoch)
        return parallel_for(run_task, &self.moving, count, self.team)

    def advance(self, int64_t epochs, double seconds):
        """Train until `epochs` are done or time is up. Return False if the graph is broken."""
        cdef int64_t end, vertices = self.attraction.matrix.rows
        cdef int64_t deadline = nanoseconds() + <int64_t>(1e9 * seconds)
        cdef bint is_sound = True
        cdef uint64_t seed
        reserve_threads(&self.team)
        with nogil:
            while self.epoch < epochs and nanoseconds() < deadline:
                end = min(self.row + self.batch_size, vertices)
                seed = split_mix(split_mix(self.seed, self.epoch), self.row)
                is_sound = self.attract(end, split_mix(seed, 0))
                is_sound = is_sound and self.move(end, split_mix(seed, 1))
                if not is_sound:
                    break
                self.row = end % vertices
                if end == vertices:
                    self.epoch += 1
            release_threads(&self.team)
        raise_if_interrupted()
        return is_sound
