// Gathers, scatters and adds through INDICES arrays, whose values are in range but may count from the end.
// The tensors of `axes` are the table, the rows, the number of the pick, and then each index.
//
// Of several picks of one place the last has to win. So a scatter takes three launches for each batch of picks:
// they clear a hash table, enter the last pick of each place in it, and write the rows of those picks.
enum Phase { MOVE, CLEAR, ENTER };
enum { TABLE, ROWS, PICK, FIRST_INDEX };

struct Entry { u64 place, pick; };  // Both are one more than their value, so that 0 is none.

struct Args {
    ELEMENT *table;
    VALUE *rows;
    Entry *entries;
    i64 phase, first, count, capacity, first_pick, picks;
    struct { const char *at; i64 itemsize, is_signed, extent, stride; } index[INDICES];
    Axes<FIRST_INDEX + INDICES> axes;
};

INLINE i64 read_index(const char *at, i64 itemsize, bool is_signed) {
    if (itemsize == 8) return *(const i64 *)at;
    if (itemsize == 4) return is_signed ? (i64)*(const i32 *)at : (i64)*(const u32 *)at;
    if (itemsize == 2) return is_signed ? (i64)*(const i16 *)at : (i64)*(const u16 *)at;
    return is_signed ? (i64)*(const i8 *)at : (i64)*(const u8 *)at;
}

#if SCATTER
// At most half of the entries are taken, so a search ends.
INLINE Entry *entry_of(const Args &a, u64 place, bool enters) {
    for (u64 at = place * 0x9E3779B97F4A7C15ull >> 32;; at++) {
        Entry *entry = a.entries + (at & (a.capacity - 1));
        const u64 found = enters ? atomicCAS(&entry->place, 0ull, place) : entry->place;
        if (found == place || found == 0) return entry;
    }
}
#endif

KERNEL indexing(const Args a) {
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < a.count; i += (i64)gridDim.x * THREADS) {
        if (SCATTER && a.phase == CLEAR) {
            a.entries[i] = {0, 0};
            continue;
        }
        const Offsets<FIRST_INDEX + INDICES> at = locate(a.axes, a.first + i);
        i64 offset = at.of[TABLE];
        u64 place = 0;
        bool is_stray = false;
#pragma unroll
        for (int j = 0; j < INDICES; j++) {
            const auto &own = a.index[j];
            i64 position = read_index(own.at + at.of[FIRST_INDEX + j] * own.itemsize, own.itemsize, own.is_signed);
            position += position < 0 ? own.extent : 0;
            if ((u64)position >= (u64)own.extent) is_stray = true, position = 0;
            offset += position * own.stride;
            place = place * own.extent + position;
        }
        // An aborted transfer leaves any bits in an index. Its op fails, but other tensors must not suffer.
        // A routed scatter also marks the rows that it leaves out in this way.
        if (is_stray) continue;
#if SCATTER
        if ((u64)(at.of[PICK] - a.first_pick) >= (u64)a.picks) continue;
        const u64 pick = at.of[PICK] + 1;
        if (a.phase == ENTER) atomicMax(&entry_of(a, place + 1, true)->pick, pick);
        else if (!a.capacity || entry_of(a, place + 1, false)->pick == pick) a.table[offset] = a.rows[at.of[ROWS]];
#elif defined(PARTS)
        for (int j = 0; j < PARTS; j++) atomicAdd(a.table[offset].at + j, a.rows[at.of[ROWS]].at[j]);
#elif ADD
        atomicAdd(a.table + offset, (ELEMENT)a.rows[at.of[ROWS]]);
#else
        a.rows[at.of[ROWS]] = a.table[offset];
#endif
    }
}
