/* Threads that share out the chunks of one phase after another.

   There is no barrier. Each thread has a share of the chunks, and when it is through with those it
   takes from the others'. Whoever finishes the last chunk opens the next phase. So a thread that
   is asleep or descheduled is waited for only if it is in the middle of a chunk. */
#ifndef GGP_POOL_H
#define GGP_POOL_H

#include <stdint.h>

/* What different threads write lies this far apart: some processors fetch lines in pairs. */
enum { CACHE_DISTANCE = 128 };

typedef struct ggp_pool ggp_pool;

/* Threads are numbered from 0, which is the one that calls pool_run. */
typedef struct job {
    /* Called while no chunk runs. Opens a phase and returns its chunks, or 0 to end the job. */
    int32_t (*next_phase)(struct job *job, int thread);
    void (*run_chunk)(struct job *job, int32_t chunk, int thread);
} job;

/* Returns when the job has ended, and no thread will look at it again. Uses as many threads as
   the pool has and the system will start, but starts no more than `useful_threads`. */
void pool_run(ggp_pool *pool, job *job, int64_t useful_threads);

int64_t nanoseconds(void);

#endif
