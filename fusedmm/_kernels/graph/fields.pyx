"""These split the lines of a table into fields, and read fields as numbers or as nodes.

A text is UTF-8 with no zero byte. Its last line ends in a line feed, and eight spare bytes follow.
A field is given by its bounds in the text, as a row of two int32.
"""

from libc.math cimport NAN
from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from ..draws cimport split_mix

import secrets

import numpy as np

cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)

cpdef enum Flag:  # of a record
    MARKED = 1  # it starts with a comment's mark
    SPANS_LINES = 2
    STAYS_OPEN = 4  # a quote does, to the end of the text

cdef enum:
    SPARE_BYTES = 8
    AHEAD = 32
    QUOTE = 34
    LINE_FEED = 10

cdef enum Kind:  # of a byte
    ORDINARY, BLANK, ENDS_FIELD

cdef struct Cursor:
    uint8_t* text
    Py_ssize_t at, size
    int32_t line
    int flags


cdef inline bint is_blank(uint8_t letter) noexcept nogil:
    return letter == c' ' or letter == c'\t'


cdef inline Py_ssize_t unquote(Cursor* c, const uint8_t* kinds) noexcept nogil:
    """Move a quoted field's letters to where its first quote was, and return their end."""
    cdef Py_ssize_t end = c.at
    c.at += 1
    while c.text[c.at] != QUOTE or c.text[c.at + 1] == QUOTE:
        if c.text[c.at] == LINE_FEED:
            if c.flags & MARKED:  # a comment's quote need not close
                return end
            if c.at == c.size - 1:
                c.flags |= STAYS_OPEN
                return end
            c.flags, c.line = c.flags | SPANS_LINES, c.line + 1
        c.text[end] = c.text[c.at]
        end, c.at = end + 1, c.at + 1 + (c.text[c.at] == QUOTE)
    c.at += 1
    while kinds[c.text[c.at]] != ENDS_FIELD:
        c.text[end] = c.text[c.at]
        end, c.at = end + 1, c.at + 1
    return end


cdef inline bint starts_comment(const uint8_t* rest) noexcept nogil:
    """Tell whether the rest of a line is a # that stands alone, and then words with no quote."""
    if rest[0] != c'#' or not is_blank(rest[1]):
        return False
    while rest[0] != LINE_FEED and rest[0] != QUOTE:
        rest += 1
    return rest[0] == LINE_FEED


def split(uint8_t[::1] text, uint8_t delimiter, bytes marks, int32_t first_line):
    """Return the fields' bounds, and for each record its first field, its line and its flags.

    The records' first fields end with the count of all. A space as `delimiter` stands for any run
    of blanks. Blanks round a field, empty fields at a record's end and empty records are left out.
    Quoted fields are unquoted in place.
    """
    cdef Cursor c = Cursor(&text[0], 0, text.shape[0] - SPARE_BYTES, first_line, 0)
    cdef bint has_runs = delimiter == c' ', ends_in_comments = has_runs and b"#" in marks
    cdef uint8_t kinds[256]
    cdef uint8_t is_mark[256]
    cdef Py_ssize_t start, end, filled, count = 0, records = 0
    memset(kinds, ORDINARY, 256)
    memset(is_mark, False, 256)
    kinds[c' '] = kinds[c'\t'] = ENDS_FIELD if has_runs else BLANK
    kinds[delimiter] = kinds[LINE_FEED] = ENDS_FIELD
    for mark in marks:
        is_mark[<uint8_t>mark] = True
    room = np.empty(2 * c.size + 3 * (c.size // 2 + 2), np.int32)
    all_bounds, by_record = room[:2 * c.size].reshape(-1, 2), room[2 * c.size:].reshape(3, -1)
    cdef int32_t[:, ::1] bounds = all_bounds, record = by_record
    with nogil:
        while c.at < c.size:
            record[0, records], record[1, records], filled, c.flags = count, c.line, count, 0
            while True:
                while is_blank(c.text[c.at]) and (has_runs or c.text[c.at] != delimiter):
                    c.at += 1
                start = c.at
                if count == record[0, records]:
                    c.flags = is_mark[c.text[start]]
                elif ends_in_comments and starts_comment(c.text + start):
                    while c.text[c.at] != LINE_FEED:
                        c.at += 1
                    break
                if c.text[start] == QUOTE:
                    end = unquote(&c, kinds)
                    while start < end and is_blank(c.text[start]):
                        start += 1
                else:
                    while kinds[c.text[c.at]] != ENDS_FIELD:
                        c.at += 1
                    end = c.at
                while start < end and is_blank(c.text[end - 1]):
                    end -= 1
                bounds[count, 0], bounds[count, 1] = start, end
                count += 1
                if start < end or c.flags & STAYS_OPEN:
                    filled = count
                if c.text[c.at] == LINE_FEED:
                    break
                c.at += 1
            c.at, c.line, count, record[2, records] = c.at + 1, c.line + 1, filled, c.flags
            records += count > record[0, records]
        record[0, records] = count
    return all_bounds[:count], by_record[0, :records + 1], *by_record[1:, :records]


cdef inline double number_in(const uint8_t* at, const uint8_t* end, uint8_t point) noexcept nogil:
    cdef bint is_negative = at[0] == c'-', has_point = False, has_digit = False
    cdef double digits = 0, scale = 1
    cdef int exponent = 0, sign = 1
    at += is_negative or at[0] == c'+'
    if end - at > 60:
        return NAN
    while at < end and at[0] | 32 != c'e':
        if at[0] == point and not has_point:
            has_point = True
        elif c'0' <= at[0] <= c'9':
            digits, has_digit = 10 * digits + (at[0] - c'0'), True
            scale *= 10 if has_point else 1
        else:
            return NAN
        at += 1
    if at < end:
        sign, at = -1 if at[1] == c'-' else 1, at + 1 + (at[1] == c'-' or at[1] == c'+')
        if not 0 < end - at <= 2:
            return NAN
        while at < end:
            if not c'0' <= at[0] <= c'9':
                return NAN
            exponent, at = 10 * exponent + (at[0] - c'0'), at + 1
        scale *= 10.0 ** (-sign * exponent)
    return (-digits if is_negative else digits) / scale if has_digit else NAN


def numbers(const uint8_t[::1] text, const int32_t[:, ::1] bounds, uint8_t point):
    """Read plain decimal numbers far more exactly than float32 needs. Any other field gives NaN."""
    result = np.empty(bounds.shape[0])
    cdef double[::1] found = result
    cdef Py_ssize_t k
    with nogil:
        for k in range(bounds.shape[0]):
            found[k] = number_in(&text[bounds[k, 0]], &text[bounds[k, 1]], point)
    return result


cdef const char* FIRST_BYTES = b"\xff\xff\xff\xff\xff\xff\xff\xff\0\0\0\0\0\0\0\0"

cdef struct Slot:
    uint64_t hashed
    uint64_t entry  # the name's number plus 1; above those 31 bits, a long name's place plus 1


cdef class Numbering:
    """This hash table numbers names by first appearance.

    No two names of up to eight bytes have the same hash, so only longer ones are compared.
    """

    cdef readonly Py_ssize_t count
    cdef Py_ssize_t used
    cdef uint64_t seed  # random, so that no file can be made to collide
    cdef uint64_t[:, ::1] slots
    cdef uint8_t[::1] letters  # of all names, each followed by a zero

    def __init__(self):
        self.seed = secrets.randbits(64)
        self.slots, self.letters = np.zeros((2, 2), np.uint64), np.empty(1, np.uint8)

    def names(self):
        return bytes(self.letters[:self.used]).decode().split("\0")[:self.count]

    cdef inline uint64_t hash_of(self, const uint8_t* name, Py_ssize_t size) noexcept nogil:
        cdef uint64_t word, mask, state = self.seed
        while size > 8:
            memcpy(&word, name, 8)
            state, name, size = split_mix(state, word), name + 8, size - 8
        memcpy(&word, name, 8)
        memcpy(&mask, FIRST_BYTES + 8 - size, 8)
        return split_mix(state, word & mask)

    cdef int make_room(self, Py_ssize_t names, Py_ssize_t letters) except -1:
        cdef uint64_t[:, ::1] old = self.slots
        cdef uint64_t at, size = 1 << (<object>(2 * names)).bit_length()
        cdef Py_ssize_t k
        if names >= 2**31 - 1 or letters >= 2**33 - 1:
            raise ValueError("it has too many nodes; expected under 2**31, in 8 GB of names")
        if letters > self.letters.shape[0]:
            grown = np.empty(2 * letters, np.uint8)
            grown[:self.used] = self.letters[:self.used]
            self.letters = grown
        if 2 * names <= old.shape[0]:
            return 0
        self.slots = np.zeros((size, 2), np.uint64)
        for k in range(old.shape[0]):
            at = old[k, 0] & (size - 1)
            while old[k, 1] and self.slots[at, 1]:
                at = (at + 1) & (size - 1)
            if old[k, 1]:
                self.slots[at, 0], self.slots[at, 1] = old[k, 0], old[k, 1]
        return 0

    def number(self, const uint8_t[::1] text, const int32_t[:, ::1] bounds):
        """Return the numbers of these fields, which do not overlap."""
        cdef Py_ssize_t k, size, length = bounds.shape[0]
        self.make_room(self.count + length, self.used + text.shape[0] + length)
        result = np.empty(length, np.int32)
        cdef int32_t[::1] found = result
        cdef uint64_t[::1] hashes = np.zeros(length + AHEAD, np.uint64)
        cdef Slot* slots = <Slot*>&self.slots[0, 0]
        cdef uint8_t* letters = &self.letters[0]
        cdef uint64_t at, place, last = self.slots.shape[0] - 1
        cdef const uint8_t* name
        cdef Slot* slot
        with nogil:
            for k in range(length):
                hashes[k] = self.hash_of(&text[bounds[k, 0]], bounds[k, 1] - bounds[k, 0])
            for k in range(length):
                prefetch(slots + (hashes[k + AHEAD] & last))
                prefetch(letters + (slots[hashes[k + AHEAD // 2] & last].entry >> 31))
                name, size, at = &text[bounds[k, 0]], bounds[k, 1] - bounds[k, 0], hashes[k]
                while True:
                    slot = slots + (at & last)
                    if slot.entry == 0:
                        memcpy(letters + self.used, name, size)
                        letters[self.used + size] = 0
                        place = self.used + 1 if size > 8 else 0
                        self.count, self.used = self.count + 1, self.used + size + 1
                        slot.hashed, slot.entry = hashes[k], place << 31 | self.count
                        break
                    place = slot.entry >> 31
                    if slot.hashed == hashes[k] and (size <= 8 if place == 0 else (
                        memcmp(letters + place - 1, name, size) == 0
                        and letters[place - 1 + size] == 0
                    )):
                        break
                    at += 1
                found[k] = <int32_t>(slot.entry & 0x7fffffff) - 1
        return result
