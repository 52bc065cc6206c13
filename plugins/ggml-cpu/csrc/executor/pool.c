#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "ggp_kernel.h"

/* A wait within a graph is usually over in SPIN_NS. After that, the thread waited for may need
   this very core, so we yield. YIELD_NS outlasts the Python between two decoding steps. */
enum { SPIN_NS = 20000, YIELD_NS = 1000000, SPINS_PER_LOOK_AT_CLOCK = 32 };

typedef struct {
    /* Its unclaimed chunks: the first in the low half, the end in the high one. The owner claims
       from the front and the others from the back. Claiming from an empty share does no harm. */
    _Alignas(CACHE_DISTANCE) _Atomic int64_t share;
    _Atomic bool dismissed; /* for thread 0 when the job ends, for the others when the pool does */
    _Atomic bool asleep;
    pthread_mutex_t mutex;
    pthread_cond_t wakeup;
    pthread_t thread;
    ggp_pool *pool;
} worker;

struct ggp_pool {
    job *job;      /* only for a thread that holds a chunk, since it may end at any other time */
    pid_t process; /* the one in which the workers exist */
    int capacity;
    _Atomic int n_workers;
    _Alignas(CACHE_DISTANCE) _Atomic int32_t unfinished;
    worker workers[];
};

static const int64_t SHARE_END = INT64_C(1) << 32;

static bool has_chunks(int64_t share) {
    return (int32_t)share < share >> 32;
}

static bool is_needed(worker *self) {
    return has_chunks(self->share) || self->dismissed;
}

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* A sleeper sets its flag and then looks for work. A waker does the reverse, so one sees the
   other. Being woken for chunks that have since been taken is no reason to sleep on. */
static void fall_asleep(worker *self) {
    pthread_mutex_lock(&self->mutex);
    self->asleep = true;
    while (self->asleep && !is_needed(self)) pthread_cond_wait(&self->wakeup, &self->mutex);
    self->asleep = false;
    pthread_mutex_unlock(&self->mutex);
}

static void wake(worker *sleeper) {
    if (!sleeper->asleep || !atomic_exchange(&sleeper->asleep, false)) return;
    pthread_mutex_lock(&sleeper->mutex);
    pthread_mutex_unlock(&sleeper->mutex);
    pthread_cond_signal(&sleeper->wakeup);
}

static void dismiss(worker *other) {
    other->dismissed = true;
    wake(other);
}

static void wait_a_while(worker *self) {
    int64_t start = 0;
    for (int spins = 1; !is_needed(self); spins++) {
        relax();
        if (spins % SPINS_PER_LOOK_AT_CLOCK) continue;
        int64_t now = nanoseconds();
        if (!start) start = now;
        if (now - start > YIELD_NS) {
            fall_asleep(self);
            return;
        }
        if (now - start > SPIN_NS) sched_yield();
    }
}

static void open_phase(ggp_pool *pool, int thread) {
    int64_t chunks = pool->job->next_phase(pool->job, thread);
    if (!chunks) {
        dismiss(&pool->workers[0]);
        return;
    }
    int64_t sharers = chunks < pool->n_workers ? chunks : pool->n_workers;
    atomic_store_explicit(&pool->unfinished, (int32_t)chunks, memory_order_relaxed);
    for (int i = 0; i < sharers; i++) {
        int64_t share = i * chunks / sharers + (i + 1) * chunks / sharers * SHARE_END;
        atomic_store_explicit(&pool->workers[i].share, share, memory_order_release);
    }
    /* A fence, in the form that ThreadSanitizer knows. */
    pool->unfinished += 0;
    for (int i = 0; i < sharers; i++) wake(&pool->workers[i]);
}

/* Runs what is left of one worker's share, and says whether that finished the phase. */
static bool drain(ggp_pool *pool, int owner, int thread) {
    _Atomic int64_t *share = &pool->workers[owner].share;
    int32_t done = 0;
    for (; has_chunks(*share); done++) {
        int64_t was = atomic_fetch_add(share, owner == thread ? 1 : -SHARE_END);
        if (!has_chunks(was)) break;
        int32_t chunk = owner == thread ? (int32_t)was : (int32_t)(was >> 32) - 1;
        pool->job->run_chunk(pool->job, chunk, thread);
    }
    return done && (pool->unfinished -= done) == 0;
}

/* A thread that opens a phase goes through every share, so no chunk depends on any other. */
static void work(ggp_pool *pool, int thread) {
    for (int visited = 0; visited < pool->n_workers;) {
        if (drain(pool, (thread + visited++) % pool->n_workers, thread)) {
            open_phase(pool, thread);
            visited = 0;
        }
    }
}

static void *serve(void *argument) {
    worker *self = argument;
    for (; !self->dismissed; wait_a_while(self))
        work(self->pool, (int)(self - self->pool->workers));
    return NULL;
}

/* Also for a forked child, which has none of the threads, and mutexes that may stay locked. */
static void reset(ggp_pool *pool) {
    pool->process = getpid();
    pool->n_workers = 1;
    for (int i = 0; i < pool->capacity; i++) {
        pool->workers[i] = (worker){
            .mutex = PTHREAD_MUTEX_INITIALIZER, .wakeup = PTHREAD_COND_INITIALIZER, .pool = pool};
    }
}

static void start_workers(ggp_pool *pool, int64_t count) {
    /* They inherit this mask, so signals go to the threads that Python knows. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; pool->n_workers < count; pool->n_workers++) {
        worker *next = &pool->workers[pool->n_workers];
        if (pthread_create(&next->thread, NULL, serve, next)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void pool_run(ggp_pool *pool, job *job, int64_t useful_threads) {
    if (pool->process != getpid()) reset(pool);
    int64_t wanted = useful_threads < pool->capacity ? useful_threads : pool->capacity;
    if (pool->n_workers < wanted) start_workers(pool, wanted);
    pool->job = job;
    pool->workers[0].dismissed = false;
    open_phase(pool, 0);
    serve(&pool->workers[0]);
}

GGP_EXPORT ggp_pool *ggp_pool_new(int n_threads) {
    ggp_pool *pool = aligned_alloc(CACHE_DISTANCE, sizeof(ggp_pool) + n_threads * sizeof(worker));
    if (pool) {
        pool->capacity = n_threads;
        reset(pool);
    }
    return pool;
}

GGP_EXPORT void ggp_pool_free(ggp_pool *pool) {
    if (pool->process == getpid()) {
        for (int i = 1; i < pool->n_workers; i++) dismiss(&pool->workers[i]);
        for (int i = 1; i < pool->n_workers; i++) pthread_join(pool->workers[i].thread, NULL);
    }
    free(pool);
}
