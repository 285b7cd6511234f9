// Runs a CUDA grid on one host thread: a block at a time, with a fiber for each of its threads.
//
// The schedule is legal but hostile. A warp runs as far as it can before the next one starts, and the order of
// blocks, warps and lanes flips from one launch or block to the next, so a missing barrier gives wrong numbers.
#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { MAX_THREADS = 1024, WARP = 32, STACK_BYTES = 128 << 10 };
// CUDA's own numbers for these errors.
enum { ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716 };
enum State { READY, AT_WARP, AT_BLOCK, DONE };

typedef struct { unsigned x, y, z; } Index;
Index shim_thread, shim_block, shim_block_size, shim_grid_size;
char *shim_dynamic;

static struct {
    jmp_buf context;
    char *stack;
    int started;
    enum State state;
    unsigned long long offered, seen;
} fibers[MAX_THREADS];

static jmp_buf scheduler;
static sigjmp_buf abandon;
static void (*kernel)(const void *);
static const void *arguments;
static unsigned launches, current;
static int votes, tally;

static Index unravel(unsigned at, Index size) {
    return (Index){at % size.x, at / size.x % size.y, at / size.x / size.y};
}

static void pause_as(enum State state) {
    fibers[current].state = state;
    if (!_setjmp(fibers[current].context)) _longjmp(scheduler, 1);
}

static void fiber_main(void) {
    for (;;) {
        kernel(arguments);
        pause_as(DONE);
    }
}

// Only a fiber's first start goes through ucontext, whose switches cost a system call each.
static __attribute__((noinline)) void resume(unsigned thread) {
    current = thread;
    shim_thread = unravel(thread, shim_block_size);
    if (_setjmp(scheduler)) return;
    if (fibers[thread].started) _longjmp(fibers[thread].context, 1);
    static ucontext_t start;
    if (!fibers[thread].stack)
        fibers[thread].stack = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    getcontext(&start);
    start.uc_stack.ss_sp = fibers[thread].stack;
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, fiber_main, 0);
    fibers[thread].started = 1;
    setcontext(&start);
}

int shim_barrier(int vote) {
    votes += vote != 0;
    pause_as(AT_BLOCK);
    return tally;
}

unsigned long long shim_shuffle(unsigned mask, unsigned long long value, unsigned lane) {
    if (mask != 0xffffffffu) siglongjmp(abandon, ILLEGAL_INSTRUCTION);
    fibers[current].offered = value;
    pause_as(AT_WARP);
    return fibers[current / WARP * WARP + lane % WARP].seen;
}

static void run_warp(unsigned first, unsigned lanes, int backwards) {
    for (;;) {
        unsigned shuffling = 0;
        for (unsigned i = 0; i < lanes; i++) {
            unsigned thread = first + (backwards ? lanes - 1 - i : i);
            resume(thread);
            shuffling += fibers[thread].state == AT_WARP;
        }
        if (!shuffling) return;
        if (shuffling != WARP) siglongjmp(abandon, ILLEGAL_INSTRUCTION);
        for (unsigned thread = first; thread < first + WARP; thread++)
            fibers[thread].seen = fibers[thread].offered;
    }
}

static void run_block(unsigned threads, int backwards) {
    unsigned warps = (threads + WARP - 1) / WARP;
    for (;;) {
        votes = 0;
        for (unsigned i = 0; i < warps; i++) {
            unsigned first = WARP * (backwards ? warps - 1 - i : i);
            run_warp(first, threads - first < WARP ? threads - first : WARP, backwards);
        }
        unsigned done = 0;
        for (unsigned thread = 0; thread < threads; thread++) done += fibers[thread].state == DONE;
        if (done == threads) return;
        // Some threads wait at a barrier that others have returned without reaching.
        if (done) siglongjmp(abandon, ILLEGAL_INSTRUCTION);
        tally = votes;
    }
}

// A check of alignment traps; a guard page faults.
static void on_fault(int signal) {
    siglongjmp(abandon, signal == SIGSEGV ? ILLEGAL_ADDRESS : MISALIGNED_ADDRESS);
}

int shim_launch(void (*entry)(const void *), const void *packed, const Index sizes[2],
                char *shared, unsigned long shared_bytes, char *dynamic, unsigned long dynamic_bytes) {
    const unsigned blocks = sizes[0].x * sizes[0].y * sizes[0].z, threads = sizes[1].x * sizes[1].y * sizes[1].z;
    static const int signals[3] = {SIGSEGV, SIGILL, SIGTRAP};
    static struct sigaction ours = {.sa_handler = on_fault}, theirs[3];
    for (int i = 0; i < 3; i++) sigaction(signals[i], &ours, &theirs[i]);
    kernel = entry;
    arguments = packed;
    shim_grid_size = sizes[0];
    shim_block_size = sizes[1];
    shim_dynamic = dynamic;
    launches++;
    int status = sigsetjmp(abandon, 1);
    if (status) {
        for (int thread = 0; thread < MAX_THREADS; thread++) fibers[thread].started = 0;
    } else {
        for (unsigned i = 0; i < blocks; i++) {
            shim_block = unravel(launches % 2 ? blocks - 1 - i : i, shim_grid_size);
            memset(dynamic, 0xff, dynamic_bytes);
            memset(shared, 0xff, shared_bytes);
            run_block(threads, (launches + i) % 2);
        }
    }
    for (int i = 0; i < 3; i++) sigaction(signals[i], &theirs[i], 0);
    return status;
}
