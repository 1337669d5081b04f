// A sparse product, row by row. A team of TEAM threads sums one row in a hash table, which has
// SLOTS slots in shared memory or, if that is 0, lies in global memory. Every index has been checked.

const int EMPTY = 0x7fffffff;
const int THREADS = 256, TEAMS = THREADS / TEAM;
const int LANES = TEAM < 32 ? 4 : 8;  // on one row of B

struct Table {
    int *keys, *count;
    real *sums;
    unsigned size;  // a power of two, and more than the keys that it will hold
};

FM_DEVICE void wait_for_team() {
    if (TEAM > 32) __syncthreads();
    else __syncwarp(fm_mask_of(TEAM));
}

// The column's slot. An absent column is added if `adds`, and else gives -1.
FM_DEVICE int slot_of(const Table &table, int column, bool adds) {
    unsigned slot = (unsigned)((unsigned long long)(column * 0x9E3779B1u) * table.size >> 32);
    for (;; slot = (slot + 1) & (table.size - 1)) {
        int key = ((volatile int *)table.keys)[slot];
        if (key == EMPTY && adds) key = atomicCAS(table.keys + slot, EMPTY, column);
        if (key == column) return slot;
        if (key == EMPTY) return adds ? (int)slot : -1;
    }
}

// Empty slots come last. By rank, NaN comes first, then the highest; the lower column wins a tie.
FM_DEVICE bool precedes(const Table &table, unsigned a, unsigned b, bool by_rank) {
    int key = table.keys[a], other = table.keys[b];
    if (by_rank && key != EMPTY && other != EMPTY) {
        if (fm_beats(table.sums[a], table.sums[b])) return true;
        if (fm_beats(table.sums[b], table.sums[a])) return false;
    }
    return key < other;
}

// A bitonic sort of all slots.
FM_DEVICE void sort(const Table &table, int rank, bool by_rank) {
    for (unsigned run = 1; run < table.size; run *= 2) {
        for (unsigned apart = run; apart > 0; apart /= 2) {
            for (unsigned pair = rank; pair < table.size / 2; pair += TEAM) {
                unsigned low = 2 * pair - (pair & (apart - 1)), high = low + apart;
                if (precedes(table, high, low, by_rank) == !(low & 2 * run)) {
                    int key = table.keys[low];
                    real sum = table.sums[low];
                    table.keys[low] = table.keys[high], table.sums[low] = table.sums[high];
                    table.keys[high] = key, table.sums[high] = sum;
                }
            }
            wait_for_team();
        }
    }
}

// Without `starts`, it only counts each row's columns. With it, it fills each row from there, and
// counts what it has kept.
extern "C" __global__ void __launch_bounds__(THREADS, 2) multiply(
    const int *__restrict__ a_indptr, const int *__restrict__ a_indices, const real *__restrict__ a_values,
    const int *__restrict__ b_indptr, const int *__restrict__ b_indices, const real *__restrict__ b_values,
    const int *mask_indptr, const int *mask_indices, const int *exclude_indptr, const int *exclude_indices,
    const int *rows, const int64 *bounds, int *global_keys, real *global_sums, int *counts,
    const int64 *starts, int *indices, real *values, int64 tasks, int64 global_slots, int top_k, int sorts,
    double threshold, int has_threshold) {
    __shared__ int shared_keys[TEAMS][SLOTS + 1], shared_counts[TEAMS];
    __shared__ real shared_sums[TEAMS][SLOTS + 1];
    const int rank = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
    const int64 own = (int64)blockIdx.x * TEAMS + team;
    Table table;
    table.keys = SLOTS ? shared_keys[team] : global_keys + own * global_slots;
    table.sums = SLOTS ? shared_sums[team] : global_sums + own * global_slots;
    table.count = shared_counts + team;

    for (int64 task = own; task < tasks; task += (int64)gridDim.x * TEAMS) {
        const int row = rows[task];
        for (table.size = 2; 3 * (int64)table.size < 4 * bounds[row];) table.size *= 2;
        wait_for_team();
        for (unsigned slot = rank; slot < table.size; slot += TEAM) table.keys[slot] = EMPTY, table.sums[slot] = 0;
        if (rank == 0) *table.count = 0;
        wait_for_team();
        if (mask_indptr) {
            for (int k = mask_indptr[row] + rank; k < mask_indptr[row + 1]; k += TEAM) slot_of(table, mask_indices[k], true);
            wait_for_team();
        }
        for (int entry = a_indptr[row] + rank / LANES; entry < a_indptr[row + 1]; entry += TEAM / LANES) {
            const int b_row = a_indices[entry], end = b_indptr[b_row + 1];
            for (int k = b_indptr[b_row] + rank % LANES; k < end; k += LANES) {
                int slot = slot_of(table, b_indices[k], !mask_indptr);
                if (starts && slot >= 0) atomicAdd(table.sums + slot, a_values[entry] * b_values[k]);
            }
        }
        wait_for_team();
        if (starts && exclude_indptr) {
            for (int k = exclude_indptr[row] + rank; k < exclude_indptr[row + 1]; k += TEAM) {
                int slot = slot_of(table, exclude_indices[k], false);
                if (slot >= 0) table.sums[slot] = 0;
            }
            wait_for_team();
        }
        if (starts && has_threshold) {
            for (unsigned slot = rank; slot < table.size; slot += TEAM) {
                if (table.sums[slot] <= (real)threshold) table.sums[slot] = 0;
            }
            wait_for_team();
        }
        const bool is_ordered = starts && (top_k >= 0 || sorts);
        if (is_ordered) {
            for (unsigned slot = rank; slot < table.size; slot += TEAM) {
                if (table.sums[slot] == 0) table.keys[slot] = EMPTY;
            }
            wait_for_team();
        }
        if (starts && top_k >= 0) {
            sort(table, rank, true);
            for (unsigned slot = (unsigned)top_k + rank; slot < table.size; slot += TEAM) table.keys[slot] = EMPTY;
            wait_for_team();
        }
        if (starts && sorts) sort(table, rank, false);
        for (unsigned slot = rank; slot < table.size; slot += TEAM) {
            if (table.keys[slot] == EMPTY || (starts && table.sums[slot] == 0)) continue;
            const int before = atomicAdd(table.count, 1);
            if (starts) {
                const int64 place = starts[row] + (is_ordered ? (int)slot : before);
                indices[place] = table.keys[slot], values[place] = table.sums[slot];
            }
        }
        wait_for_team();
        if (rank == 0) counts[row] = *table.count;
    }
}
