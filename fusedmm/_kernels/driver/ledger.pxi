# Decides how many threads a run gets. The bits do not depend on them, so it is free to adapt.
#
# A run gains the time that half as many threads would have taken, less the time that it took. It
# loses where a helper is woken in vain, or is put off its core in the middle of an item. Once the
# losses exceed the savings, runs use half the threads until they have earned another trial. Trials
# thus cost at most a set share of the time. Runs of each size have an account of their own.

cdef enum:
    EARNED_SHARE = 32  # a run on fewer threads earns this part of its time
    IDLE_EARNED_SHARE = 512  # and so does time between runs, as the machine may have changed
    TRIAL_SAVINGS = 400 * MICROSECOND  # enough to start a crew, and for it to begin spinning
    MOST_SAVINGS = 16 * MILLISECOND  # a few time slices, so that one hiccup changes nothing
    MOST_DEBT = 16 * MILLISECOND
    # A helper that is awake and does not come is waiting for a core. Sharing a short run wastes
    # a part of that core, which somebody else has a use for.
    ABSENCE_FINE = 200 * MICROSECOND
    CROWD_MEMORY = 50 * MILLISECOND
    ACCOUNTS = 12

# Concurrent callers may overwrite each other's entries, which does no harm.
cdef struct Account:
    int64_t balance, updated
    int64_t most_threads  # 0 unless it is earning a trial

# The Python threads that are in a run at once divide the cores among them.
cdef struct Crowd:
    int64_t callers, cores_each, until

cdef Account accounts[ACCOUNTS]
cdef Crowd crowd
cdef bint adapts = True


def adapt_threads(bint is_on):
    """False makes every run call all its helpers, for checks that want them to take part."""
    global adapts
    adapts = is_on


cdef inline void join_crowd(int64_t now) noexcept nogil:
    cdef int64_t callers = atomic_add(&crowd.callers, 1) + 1
    if callers > 1:
        poke(&crowd.cores_each, max(fm_processors() // callers, 1))
        poke(&crowd.until, now + CROWD_MEMORY)


cdef inline void leave_crowd() noexcept nogil:
    if atomic_add(&crowd.callers, -1) > 1:
        poke(&crowd.until, nanoseconds() + CROWD_MEMORY)


cdef void earn(Account* account, int64_t amount) noexcept nogil:
    cdef int64_t balance = peek(&account.balance)
    if balance < TRIAL_SAVINGS:
        poke(&account.balance, min(balance + amount, <int64_t>TRIAL_SAVINGS))
    if balance + amount >= TRIAL_SAVINGS:
        poke(&account.most_threads, 0)


cdef Account* account_for(Py_ssize_t items, int64_t now) noexcept nogil:
    cdef Account* account = accounts
    while items > 2 and account < accounts + ACCOUNTS - 1:
        account, items = account + 1, items // 2
    earn(account, (now - peek(&account.updated)) // IDLE_EARNED_SHARE)
    poke(&account.updated, now)
    return account


cdef inline int threads_allowed(const Account* account, int threads, int64_t now) noexcept nogil:
    if adapts and now < peek(&crowd.until):
        threads = min(threads, <int>peek(&crowd.cores_each))
    cdef int most = <int>peek(&account.most_threads)
    return min(threads, most) if adapts and most else threads


cdef void enter_run(
    Account* account, const Board* board, Py_ssize_t items, bint were_awake, int64_t took
) noexcept nogil:
    cdef int64_t threads = lower_half(board.posted), balance = peek(&account.balance)
    if not board.usual_items:
        return
    cdef int64_t absent = threads - (items - board.usual_items)
    cdef int64_t gain = board.usual_time * items // board.usual_items // (threads // 2) - took
    gain -= were_awake * ABSENCE_FINE * absent // (threads - 1)
    if peek(&account.most_threads) and gain >= 0:
        earn(account, took // EARNED_SHARE)
        return
    poke(&account.balance, min(max(balance + gain, -<int64_t>MOST_DEBT), <int64_t>MOST_SAVINGS))
    if balance + gain < 0:
        poke(&account.most_threads, threads // 2)
