// Sharing a loop among threads, on cores that other processes may want too.
//
// OpenMP ends each loop at a barrier, so one thread that has lost its core holds up the rest for a
// whole time slice, hundreds of times a token. Here the caller waits only for tasks that have been
// begun, and does the share of any helper that does not turn up.
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

#define MOST_THREADS 256
#define STACK_BYTES (8 << 20)  // musl's default is too small for attention's tiles
#define SEPARATE _Alignas(2 * CACHE_LINE)

// In nanoseconds. A helper spins through the gap between two kernels, offers its core to others
// through the gap between two steps, and then sleeps.
#define HELPER_SPINS 20000
#define HELPER_YIELDS 1000000
#define CALLER_SPINS 100000

// A number that threads can sleep on.
typedef struct {
    SEPARATE _Atomic int64_t value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Counter;

#define COUNTER {0, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static Counter loops_begun = COUNTER, tasks_left = COUNTER;
static atomic_int threads = 1;
static Task *current_task;
static const void *current_job;
// The end of a thread's indices in the high half, and the next in the low. As one word, a share
// can be claimed from safely by a helper that is several loops late.
static struct { SEPARATE _Atomic uint64_t span; } shares[MOST_THREADS];

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void add(Counter *counter, int64_t amount) {
    counter->value += amount;
    if (!counter->sleepers) return;
    pthread_mutex_lock(&counter->lock);  // a sleeper is now either waiting or yet to look
    pthread_mutex_unlock(&counter->lock);
    pthread_cond_broadcast(&counter->changed);
}

// No deadline: helpers wait for work, and the engine times the caller's step from outside.
static void await_change(Counter *counter, int64_t seen, int64_t spins, int64_t yields) {
    for (int64_t start = nanoseconds(), waited = 0; waited < spins + yields;) {
        if (counter->value != seen) return;
        if (waited > spins) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        waited = nanoseconds() - start;
    }
    pthread_mutex_lock(&counter->lock);
    counter->sleepers++;
    while (counter->value == seen) pthread_cond_wait(&counter->changed, &counter->lock);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->lock);
}

// A thread takes neighbouring indices, which suits prefetching, and then turns to other shares.
static void work(int own) {
    int64_t done = 0;
    for (int i = 0, count = threads; i < count; i++) {
        _Atomic uint64_t *share = &shares[(own + i) % count].span;
        for (uint64_t span = *share; (uint32_t)span < span >> 32;) {
            if (!atomic_compare_exchange_weak(share, &span, span + 1)) continue;
            current_task(current_job, (uint32_t)span++);
            done++;
        }
    }
    if (done) add(&tasks_left, -done);
}

static void *help(void *own) {
    for (;;) {
        int64_t seen = loops_begun.value;
        work((intptr_t)own);
        await_change(&loops_begun, seen, HELPER_SPINS, HELPER_YIELDS);
    }
    return NULL;
}

void for_each(Task *task, const void *job, int64_t count, bool is_large) {
    int team = threads;
    if (!is_large || count < 2 || team == 1) {
        for (int64_t index = 0; index < count; index++) task(job, index);
        return;
    }
    current_task = task, current_job = job, tasks_left.value = count;
    for (int i = 0; i < team; i++) {
        uint64_t first = count * i / team, end = count * (i + 1) / team;
        atomic_store_explicit(&shares[i].span, end << 32 | first, memory_order_release);
    }
    add(&loops_begun, 1);
    work(0);
    // Sleeping frees this core for a helper that lost its own in the middle of a task.
    for (int64_t left; (left = tasks_left.value);) await_change(&tasks_left, left, CALLER_SPINS, 0);
}

// Grows the team, which includes the caller. If the system refuses a thread, fewer do the work.
bool start_threads(int64_t wanted) {
    pthread_attr_t attributes;
    pthread_t helper;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (threads < smaller(wanted, MOST_THREADS) &&
           !pthread_create(&helper, &attributes, help, (void *)(intptr_t)threads))
        threads++;
    pthread_attr_destroy(&attributes);
    return true;
}
