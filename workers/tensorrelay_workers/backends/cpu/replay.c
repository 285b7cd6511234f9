/* Calls a run of kernels, `times` times over. */

typedef __INT64_TYPE__ i64;

struct call {
    void (*kernel)(const void *arguments);
    const void *arguments;
};

struct args {
    const struct call *calls;
    i64 count, times;
};

void replay(const struct args *a) {
    const struct call *first = a->calls, *end = first + a->count;
    for (i64 left = a->times; left > 0; left--)
        for (const struct call *call = first; call < end; call++) call->kernel(call->arguments);
}

/* Iterations of a graph, or a template: runs of kernels, and small messages to and from neighbours, on Linux.
 *
 * It writes and reads the very frames and notices that comm/ring.py and comm/writer.py do, so neither end
 * knows which the other uses. It takes only the plain case. At anything else it stops before that leg, having
 * done none of it, and leaves it to Python.
 */

struct timespec { long seconds, nanoseconds; };
struct pollfd { int file; short events, happened; };
long read(int file, void *to, unsigned long bytes), write(int file, const void *from, unsigned long bytes);
int poll(struct pollfd *files, unsigned long count, int milliseconds), sched_yield(void);
int clock_gettime(int clock, struct timespec *time);

enum { MONOTONIC = 1, READABLE = 1, ALIGNMENT = 64, NOTICES = 64 };
enum kind { OTHER, KERNELS, SEND, RECEIVE };

struct notice {
    unsigned ring, pid;
    i64 position, length, whole;
};

struct payload { i64 item, size; };

struct head {
    i64 collective, sender, tag, step, count;
    struct payload payloads[];
};

struct wire {
    i64 bell, number, capacity; /* No capacity: there is no ring. */
    i64 *taken, *written;
    char *data;
};

struct span {
    struct payload payload;
    char *address;
};

struct leg {
    i64 kind, count;
    const void *table; /* Of calls, or of spans. */
    const struct wire *wire;
    i64 offset, number, step;
    i64 spent; /* Nanoseconds. */
};

struct relocation { i64 *word, block, offset; };

struct journey {
    struct leg *legs;
    i64 count, collectives, collective, worker, pid, bell, is_wired;
    i64 watch, rest, patience, slice, resting_until; /* Nanoseconds. */
    i64 end, iteration, at, stop, itemised;
    i64 computed, waited; /* Nanoseconds in kernels, and in receives. */
    const struct relocation *relocations;
    i64 relocation_count;
    const i64 *bases; /* The address of each block, if they have moved. */
    i64 heard; /* The notices that it has read, and not yet used. */
    struct notice notices[NOTICES];
};

static i64 now(void) {
    struct timespec time;
    clock_gettime(MONOTONIC, &time);
    return time.seconds * 1000000000 + time.nanoseconds;
}

static i64 aligned(i64 offset) { return (offset + ALIGNMENT - 1) & -ALIGNMENT; }

static i64 head_length(const struct leg *leg) { return sizeof(struct head) + leg->count * sizeof(struct payload); }

static i64 frame_length(const struct leg *leg) {
    const struct span *spans = leg->table;
    i64 length = head_length(leg);
    for (i64 at = 0; at < leg->count; at++) length = aligned(length) + spans[at].payload.size;
    return length;
}

static i64 tag(const struct journey *j, const struct leg *leg) { return j->iteration * j->collectives + leg->number; }

/* Only the narrow ring is wired. */
static int fits(const struct journey *j, const struct leg *leg, i64 length) {
    return j->is_wired && length <= leg->wire->capacity / 4;
}

static int send(const struct journey *j, const struct leg *leg) {
    const struct wire *wire = leg->wire;
    const struct span *spans = leg->table;
    i64 length = frame_length(leg);
    if (!fits(j, leg, length)) return 0;
    i64 position = aligned(*wire->written), start = position % wire->capacity;
    if (start + length > wire->capacity) position += wire->capacity - start, start = 0;
    if (position + length - __atomic_load_n(wire->taken, __ATOMIC_ACQUIRE) > wire->capacity) return 0;

    struct head *head = (struct head *)(wire->data + start);
    *head = (struct head){j->collective + leg->offset, j->worker, tag(j, leg), leg->step, leg->count};
    for (i64 at = 0, offset = head_length(leg); at < leg->count; offset += spans[at++].payload.size) {
        head->payloads[at] = spans[at].payload;
        offset = aligned(offset);
        __builtin_memcpy((char *)head + offset, spans[at].address, spans[at].payload.size);
    }
    struct notice notice = {wire->number, j->pid, position, length, length};
    if (write(wire->bell, &notice, sizeof notice) != sizeof notice) return 0;
    *wire->written = position + length;
    return 1;
}

/* The oldest notice for a ring. None if its patience runs out, or other rings' notices fill the list. */
static struct notice *await(struct journey *j, i64 ring) {
    for (i64 seen = 0, began = 0;;) {
        for (; seen < j->heard; seen++)
            if (j->notices[seen].ring == ring) return &j->notices[seen];
        if (j->heard == NOTICES) return 0;
        long bytes = read(j->bell, j->notices + j->heard, (NOTICES - j->heard) * sizeof(struct notice));
        if (bytes > 0) {
            j->heard += bytes / sizeof(struct notice);
            continue;
        }
        i64 time = now(), waited = time - (began = began ? began : time);
        if (waited >= j->patience) return 0;
        if (waited < j->watch && time >= j->resting_until) {
            sched_yield();
            i64 away = now() - time;
            if (away > j->watch) j->resting_until = time + away * j->rest;
        } else
            poll(&(struct pollfd){j->bell, READABLE}, 1, (j->patience - waited + 999999) / 1000000);
    }
}

static int receive(struct journey *j, const struct leg *leg) {
    const struct wire *wire = leg->wire;
    const struct span *spans = leg->table;
    i64 length = frame_length(leg);
    struct notice *notice = fits(j, leg, length) ? await(j, wire->number) : 0;
    if (!notice || notice->length != length || notice->whole != length) return 0;

    const struct head *head = (const struct head *)(wire->data + notice->position % wire->capacity);
    if (head->collective != j->collective + leg->offset || head->tag != tag(j, leg) || head->step != leg->step) return 0;
    if (head->count != leg->count) return 0;
    for (i64 at = 0; at < leg->count; at++)
        if (__builtin_memcmp(&head->payloads[at], &spans[at].payload, sizeof(struct payload))) return 0;
    for (i64 at = 0, offset = head_length(leg); at < leg->count; offset += spans[at++].payload.size) {
        offset = aligned(offset);
        __builtin_memcpy(spans[at].address, (const char *)head + offset, spans[at].payload.size);
    }
    __atomic_store_n(wire->taken, notice->position + length, __ATOMIC_RELEASE);
    __builtin_memmove(notice, notice + 1, (j->notices + --j->heard - notice) * sizeof *notice);
    return 1;
}

void replay_express(struct journey *const *argument) {
    struct journey *j = *argument;
    j->heard = j->computed = j->waited = 0;
    for (i64 at = 0; j->bases && at < j->relocation_count; at++)
        *j->relocations[at].word = j->bases[j->relocations[at].block] + j->relocations[at].offset;
    j->bases = 0;
    for (i64 time = now(), deadline = time + j->slice; j->iteration < j->end && j->at != j->stop;) {
        struct leg *leg = &j->legs[j->at];
        int done = leg->kind == KERNELS;
        if (done) replay(&(struct args){leg->table, leg->count, 1});
        else done = leg->kind == SEND ? send(j, leg) : leg->kind == RECEIVE && receive(j, leg);
        i64 spent = now() - time;
        time += spent;
        if (leg->kind == KERNELS) leg->spent += spent * j->itemised, j->computed += spent;
        if (leg->kind == RECEIVE) j->waited += spent;
        if (!done) return;
        if (++j->at == j->count) j->at = 0, j->iteration++;
        if (time >= deadline) return;
    }
}
