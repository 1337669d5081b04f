"""This sums a layout's repulsion within each component, after Barnes and Hut, and moves vertices.

This source is built once for each instruction set. Each component has a k-d tree. The vertices of a
leaf meet near vertices one by one, and far cells as single masses. The cells that are far from a
whole group of leaves are met only by the leaves' centres. Time is O(n log n).
"""

from libc.math cimport INFINITY, logf
from libc.stdint cimport int32_t, int64_t, uint32_t

from .._driver cimport data_of
from .._runtime cimport Team, run_team, team_for
from ..serial cimport check_signals_at
from ..vector cimport *

import numpy as np

cdef enum:
    LEAF = 16  # vertices; a multiple of LANES
    SOURCES = 256  # met at a time
    GROUP = LEAF * LEAF  # vertices, whose leaves' centres are met as one leaf's vertices are
    BRANCH = 4096  # vertices that one thread sorts

cdef float FAR = 4  # a cell counts as one mass if its squared distance is this times its variance
cdef float SMOOTH = 2  # and likewise, by a group's variance, it pushes all of a leaf alike
cdef double DRIFT = 0.7  # the growth of the leaves' log variance at which they are sorted again

cdef struct Place:
    float x, y, one, unused  # with the 1, the attraction's kernel sums its own factors too

cdef struct Pull:
    float x, y, total, unused  # the neighbours' places, summed by their factors; and those

cdef struct Body:
    float x, y, mass
    int32_t vertex

cdef struct Push:
    float x, y, stiffness

cdef struct Cell:
    # In preorder, so a cell's first half comes right after it.
    float x, y, mass, variance
    int32_t first, count  # of the bodies
    int32_t after  # the next cell that is not within this one
    int32_t root

cdef struct Box:
    float left, right, bottom, top

cdef struct Field:
    Body* bodies
    Cell* cells
    int32_t* groups
    int32_t* branches
    Push* pushes
    int32_t cell_count, group_count, branch_count


cdef void plant(Field* field, int32_t first, int32_t count, int32_t root) noexcept nogil:
    """Build a tree, whose shape depends on the count alone. All leaves but the last are full."""
    cdef Cell* cell = field.cells + field.cell_count
    cdef int32_t half = (count + LEAF - 1) // LEAF // 2 * LEAF
    cell.first, cell.count, cell.root = first, count, root
    field.cell_count += 1
    if count > LEAF:
        plant(field, first, half, root)
        plant(field, first + half, count - half, root)
    cell.after = field.cell_count


cdef int32_t list_cells(const Field* field, int32_t most, int32_t* found) noexcept nogil:
    """List the largest cells that have at most that many vertices, and return their count."""
    cdef int32_t number = 0, count = 0
    while number < field.cell_count:
        if field.cells[number].count > most:
            number += 1
        else:
            found[count] = number
            number, count = field.cells[number].after, count + 1
    return count


cdef inline Box box_of(const Body* bodies, int32_t count) noexcept nogil:
    cdef Box box = Box(INFINITY, -INFINITY, INFINITY, -INFINITY)
    cdef int32_t k
    for k in range(count):
        box.left, box.right = min(box.left, bodies[k].x), max(box.right, bodies[k].x)
        box.bottom, box.top = min(box.bottom, bodies[k].y), max(box.top, bodies[k].y)
    return box


cdef inline float square_of(float across, float up) noexcept nogil:
    return across * across + up * up


cdef inline float along(const Body* body, int axis) noexcept nogil:
    return (&body.x)[axis]


cdef void split(const Field* field, const Cell* cell) noexcept nogil:
    """Halve a cell across its longer side, by Hoare's selection.

    Bodies that have moved little are soon in order.
    """
    cdef Body* bodies = field.bodies + cell.first
    cdef Box box = box_of(bodies, cell.count)
    cdef int axis = box.top - box.bottom > box.right - box.left
    cdef int32_t low = 0, high = cell.count - 1, half = cell[1].count, i, k
    cdef float pivot
    while low < high:
        i, k, pivot = low, high, along(bodies + half, axis)
        while i <= k:
            while along(bodies + i, axis) < pivot:
                i += 1
            while pivot < along(bodies + k, axis):
                k -= 1
            if i <= k:
                bodies[i], bodies[k] = bodies[k], bodies[i]
                i, k = i + 1, k - 1
        low, high = i if k < half else low, k if half < i else high


cdef bint sort_branch(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Field* field = <const Field*>context
    cdef int32_t k
    for k in range(field.branches[item], field.cells[field.branches[item]].after):
        if field.cells[k].count > LEAF:
            split(field, field.cells + k)
    return True


cdef void weigh(Field* field, int32_t number) noexcept nogil:
    """Compute a cell's mass, centre and variance, given that its halves have theirs."""
    cdef Cell* cell = field.cells + number
    cdef const Body* bodies = field.bodies + cell.first
    cdef const Cell* one = cell + 1
    cdef const Cell* other
    cdef float x = 0, y = 0, mass = 0, squares = 0, across, up, share
    cdef int32_t k
    if cell.count <= LEAF:
        for k in range(cell.count):
            across, up = bodies[k].x - bodies.x, bodies[k].y - bodies.y
            x, y = x + bodies[k].mass * across, y + bodies[k].mass * up
            mass, squares = mass + bodies[k].mass, squares + bodies[k].mass * square_of(across, up)
        cell.x, cell.y, cell.mass = bodies.x + x / mass, bodies.y + y / mass, mass
        cell.variance = squares / mass - square_of(x / mass, y / mass)
    else:
        other = field.cells + one.after
        across, up, cell.mass = other.x - one.x, other.y - one.y, one.mass + other.mass
        share = other.mass / cell.mass
        cell.x, cell.y = one.x + share * across, one.y + share * up
        cell.variance = share * other.variance + (1 - share) * (
            one.variance + share * square_of(across, up)
        )


cdef double weigh_all(Field* field) noexcept nogil:
    """Return the mean log variance of the leaves that sorting could change."""
    cdef double total = 0
    cdef int32_t k, leaves = 0
    for k in reversed(range(field.cell_count)):
        weigh(field, k)
        if field.cells[k].count <= LEAF and field.cells[k].root != k:
            total, leaves = total + logf(max(field.cells[k].variance, <float>1e-8)), leaves + 1
    return total / max(leaves, 1)


cdef struct Targets:
    real x[LEAF]
    real y[LEAF]
    real push_x[LEAF]
    real push_y[LEAF]
    real stiffness[LEAF]


cdef void meet(Targets* own, const Body* sources, int count) noexcept nogil:
    """Add each source's push, which is its mass over the square of its distance."""
    cdef vec x, y, push_x, push_y, stiffness, across, up, square, factor
    cdef int part, lane, k
    for part in range(LEAF // LANES):
        lane = part * LANES
        x, y = load(own.x + lane), load(own.y + lane)
        push_x, push_y = load(own.push_x + lane), load(own.push_y + lane)
        stiffness = load(own.stiffness + lane)
        for k in range(count):
            across, up = sub(x, splat(sources[k].x)), sub(y, splat(sources[k].y))
            square = fma(across, across, mul(up, up))
            factor = add(square, splat(1e-8))  # so that no force overflows
            factor = keep(positive(square), div(splat(sources[k].mass), mul(factor, sqrt(factor))))
            push_x, push_y = fma(factor, across, push_x), fma(factor, up, push_y)
            stiffness = add(stiffness, factor)
        store(own.push_x + lane, push_x)
        store(own.push_y + lane, push_y)
        store(own.stiffness + lane, stiffness)


cdef inline float square_to(const Cell* cell, Box box) noexcept nogil:
    return square_of(cell.x - min(max(cell.x, box.left), box.right),
                     cell.y - min(max(cell.y, box.bottom), box.top))


cdef inline bint is_one_mass(const Cell* cell, float square, const Cell* target) noexcept nogil:
    cdef bint holds_target = <uint32_t>(target.first - cell.first) < <uint32_t>cell.count
    return (square >= FAR * cell.variance) & (not holds_target)


cdef inline void aim(Targets* own, int k, float x, float y) noexcept nogil:
    own.x[k], own.y[k], own.push_x[k], own.push_y[k], own.stiffness[k] = x, y, 0, 0, 0


cdef void meet_near(
    const Field* field, const Cell* leaf, Targets* own, const int32_t* near, int near_count
) noexcept nogil:
    cdef Body sources[SOURCES + LEAF]
    cdef Box box = box_of(field.bodies + leaf.first, leaf.count)
    cdef const Cell* cell
    cdef int32_t each, k, number, end, count = 0
    for each in range(near_count):
        number, end = near[each], field.cells[near[each]].after
        while number < end:
            cell = field.cells + number
            number += 1
            if is_one_mass(cell, square_to(cell, box), leaf):
                sources[count] = Body(cell.x, cell.y, cell.mass, 0)
                count, number = count + 1, cell.after
            elif cell.count <= LEAF:
                for k in range(LEAF):  # past the last leaf are spare bodies
                    sources[count + k] = field.bodies[cell.first + k]
                count += cell.count
            if count >= SOURCES:
                meet(own, sources, count)
                count = 0
    meet(own, sources, count)


cdef bint repel_group(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Field* field = <const Field*>context
    cdef const Cell* group = field.cells + field.groups[item]
    cdef const Cell* leaves[LEAF]
    cdef Targets centres
    cdef Targets own[LEAF]
    cdef Body far[SOURCES]
    cdef int32_t near[SOURCES]
    cdef const Cell* cell
    cdef const Body* body
    cdef int32_t k, leaf, number, leaf_count = 0, far_count = 0, near_count = 0
    for number in range(field.groups[item], group.after):
        cell = field.cells + number
        if cell.count <= LEAF:
            for k in range(LEAF):
                body = field.bodies + cell.first + min(k, cell.count - 1)
                prefetch(field.pushes + body.vertex)
                aim(own + leaf_count, k, body.x, body.y)
            leaves[leaf_count], leaf_count = cell, leaf_count + 1
    for k in range(LEAF):
        cell = leaves[min(k, leaf_count - 1)]
        aim(&centres, k, cell.x, cell.y)

    cdef Box box = box_of(field.bodies + group.first, group.count)
    cdef int32_t end = field.cells[group.root].after
    cdef float square
    cdef bint is_whole
    number = group.root
    while number < end:
        cell = field.cells + number
        square = square_to(cell, box)
        is_whole = is_one_mass(cell, square, group)
        if is_whole and square >= SMOOTH * group.variance:
            far[far_count], far_count = Body(cell.x, cell.y, cell.mass, 0), far_count + 1
        elif is_whole or cell.count <= GROUP:
            near[near_count], near_count = number, near_count + 1
        number = cell.after if is_whole or cell.count <= GROUP else number + 1
        if far_count == SOURCES or number == end:
            meet(&centres, far, far_count)
            far_count = 0
        if near_count == SOURCES or number == end:
            for leaf in range(leaf_count):
                meet_near(field, leaves[leaf], own + leaf, near, near_count)
            near_count = 0

    for leaf in range(leaf_count):
        for k in range(leaves[leaf].count):
            body = field.bodies + leaves[leaf].first + k
            field.pushes[body.vertex] = Push(
                body.mass * (own[leaf].push_x[k] + centres.push_x[leaf]),
                body.mass * (own[leaf].push_y[k] + centres.push_y[leaf]),
                body.mass * (own[leaf].stiffness[k] + centres.stiffness[leaf]),
            )
    return True


cdef class Repulsion:
    """This keeps the k-d trees of a graph's components, and sums the repulsion over them.

    `members` lists the vertices by component, and `sizes` counts each one's.
    """

    cdef Field field
    cdef int32_t vertices
    cdef double sorted_spread
    cdef Team team
    cdef list owners
    cdef readonly object pushes

    def __init__(
        self, const int32_t[::1] members, const int64_t[::1] sizes, const float[::1] masses,
        thread_limit,
    ):
        cdef Field* field = &self.field
        cdef int32_t k, first = 0
        cdef int64_t leaves = len(sizes) + len(members) // LEAF
        self.vertices, self.owners, self.sorted_spread = len(members), [], -INFINITY
        self.pushes = np.empty((self.vertices, 3), np.float32)
        field.pushes = <Push*>data_of(self.pushes)
        field.bodies = <Body*>self.new_room((self.vertices + LEAF) * sizeof(Body))
        field.cells = <Cell*>self.new_room(2 * leaves * sizeof(Cell))
        field.groups = <int32_t*>self.new_room(leaves * sizeof(int32_t))
        field.branches = <int32_t*>self.new_room(leaves * sizeof(int32_t))
        for k in range(self.vertices):
            field.bodies[k] = Body(0, 0, masses[members[k]], members[k])
        for k in range(len(sizes)):
            plant(field, first, sizes[k], field.cell_count)
            first += sizes[k]
        field.group_count = list_cells(field, GROUP, field.groups)
        field.branch_count = list_cells(field, BRANCH, field.branches)
        self.team = team_for(self.vertices // (2 * GROUP), thread_limit)

    cdef void* new_room(self, size) except NULL:
        self.owners.append(np.zeros(size, np.uint8))
        return data_of(self.owners[len(self.owners) - 1])

    def measure(self, const float[:, ::1] positions):
        """Fill `pushes`. The cells keep their vertices until those have drifted apart."""
        cdef Field* field = &self.field
        cdef const Place* places = <const Place*>&positions[0, 0]
        cdef Body* body
        cdef const Cell* cell
        cdef int32_t k
        cdef bint has_drifted
        with nogil:
            for k in range(self.vertices):
                body = field.bodies + k
                prefetch(places + body[LEAF].vertex)
                body.x, body.y = places[body.vertex].x, places[body.vertex].y
            has_drifted = not weigh_all(field) < self.sorted_spread + DRIFT
            for k in range(field.cell_count if has_drifted else 0):
                cell = field.cells + k
                if cell.count > BRANCH:
                    check_signals_at(cell.first, cell.first + cell.count)
                    split(field, cell)
        if has_drifted:
            run_team(sort_branch, field, field.branch_count, self.team)
            self.sorted_spread = weigh_all(field)
        run_team(repel_group, field, field.group_count, self.team)


def move(
    float[:, ::1] positions, float[:, ::1] velocities, const float[:, ::1] pulled,
    const float[:, ::1] pushed, float momentum,
):
    """Take Nesterov's step along each force, over the stiffness with which the vertex is held.

    Along an edge, the attraction's stiffness is up to twice its factor.
    """
    cdef Place* places = <Place*>&positions[0, 0]
    cdef const Pull* pulls = <const Pull*>&pulled[0, 0]
    cdef const Push* pushes = <const Push*>&pushed[0, 0]
    cdef float scale, across, up
    cdef Py_ssize_t k
    with nogil:
        for k in range(positions.shape[0]):
            scale = <float>0.8 / (2 * pulls[k].total + pushes[k].stiffness + <float>1e-20)
            across = scale * (pulls[k].x - pulls[k].total * places[k].x + pushes[k].x)
            up = scale * (pulls[k].y - pulls[k].total * places[k].y + pushes[k].y)
            velocities[k, 0] = momentum * (velocities[k, 0] + across)
            velocities[k, 1] = momentum * (velocities[k, 1] + up)
            places[k].x += velocities[k, 0] + across
            places[k].y += velocities[k, 1] + up
