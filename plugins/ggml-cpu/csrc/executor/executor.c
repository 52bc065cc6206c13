/* Runs a list of kernel calls on a pool. */
#include <stdatomic.h>

#include "pool.h"
#include "tensor.h"

/* Python builds arrays of these, as rows of int64. */
typedef struct {
    const ggp_kernel *kernel;
    const ggp_tensor *tensors; /* the inputs, and then the output */
    int64_t n_inputs;
    const void *params;
    int64_t nanoseconds; /* added to while profiling */
    int64_t chunks[GGP_MAX_PHASES];
} ggp_call;

/* Declared again in _native.py. */
typedef struct ggp_program {
    ggp_call *calls;
    int64_t n_calls, n_threads, profile;
    int64_t shared_size, thread_size, most_chunks; /* set by ggp_plan */
    char *scratch;                                 /* shared_size + n_threads * thread_size */
    int64_t call, phase, chunk;                    /* the first that has not run */
} ggp_program;

typedef struct {
    job job;
    ggp_program *program;
    int64_t deadline, last_clock;
    int32_t open_chunks;
    _Atomic ggp_status status;
} execution;

/* A longer phase is run in parts, so that the deadline is looked at now and then. */
enum { MOST_CHUNKS_PER_THREAD = 64 };

static ggp_args args_of(const ggp_program *program, const ggp_call *call) {
    return (ggp_args){
        .inputs = call->tensors,
        .output = call->tensors + call->n_inputs,
        .params = call->params,
        .n_inputs = (int32_t)call->n_inputs,
        .n_threads = (int32_t)program->n_threads,
    };
}

static int64_t room_for(size_t (*size)(const ggp_args *), const ggp_args *args) {
    return size ? round_up((int64_t)size(args), CACHE_DISTANCE) : 0;
}

/* Asks the kernels for their chunks and scratch. On failure, `call` is the one at fault. */
GGP_EXPORT ggp_status ggp_plan(ggp_program *program) {
    for (program->call = 0; program->call < program->n_calls; program->call++) {
        ggp_call *call = &program->calls[program->call];
        const ggp_kernel *kernel = call->kernel;
        if (!kernel || kernel->abi != GGP_KERNEL_ABI) return GGP_BAD_ARGUMENT;
        ggp_args args = args_of(program, call);
        program->shared_size = max64(program->shared_size, room_for(kernel->scratch_size, &args));
        program->thread_size =
            max64(program->thread_size, room_for(kernel->thread_scratch_size, &args));
        for (int i = 0; i < GGP_MAX_PHASES && kernel->phases[i].run; i++) {
            if (!kernel->phases[i].chunks) return GGP_BAD_ARGUMENT;
            call->chunks[i] = kernel->phases[i].chunks(&args);
            if (call->chunks[i] < 0) return GGP_BAD_ARGUMENT;
            program->most_chunks = max64(program->most_chunks, call->chunks[i]);
        }
    }
    return GGP_OK;
}

static void run_chunk(job *job, int32_t chunk, int thread) {
    execution *self = (execution *)job;
    const ggp_program *program = self->program;
    const ggp_call *call = &program->calls[program->call];
    ggp_args args = args_of(program, call);
    args.scratch = program->scratch;
    args.thread_scratch = program->scratch + program->shared_size + thread * program->thread_size;
    ggp_status status = call->kernel->phases[program->phase].run(&args, program->chunk + chunk);
    if (status != GGP_OK) self->status = status;
}

/* Moves past the chunks that have just run, and says whether to go on. */
static bool close_chunks(execution *self) {
    ggp_program *program = self->program;
    int64_t now = nanoseconds();
    if (program->profile) program->calls[program->call].nanoseconds += now - self->last_clock;
    self->last_clock = now;
    program->chunk += self->open_chunks;
    return self->status == GGP_OK && now < self->deadline;
}

static int32_t next_phase(job *job, int thread) {
    execution *self = (execution *)job;
    ggp_program *program = self->program;
    if (self->open_chunks && !close_chunks(self)) return 0;
    while (program->call < program->n_calls) {
        int64_t left = program->calls[program->call].chunks[program->phase] - program->chunk;
        self->open_chunks = (int32_t)min64(left, MOST_CHUNKS_PER_THREAD * program->n_threads);
        if (left > 1) return self->open_chunks;
        if (left == 1) { /* not worth handing over */
            run_chunk(job, 0, thread);
            if (!close_chunks(self)) break;
        }
        program->chunk = 0;
        program->phase = (program->phase + 1) % GGP_MAX_PHASES;
        program->call += program->phase == 0;
    }
    return 0;
}

/* Goes on from the program's position until it ends, a kernel fails, or `patience` nanoseconds
   have passed. No thread touches the program once this returns, so it may be left unfinished. */
GGP_EXPORT ggp_status ggp_run(ggp_pool *pool, ggp_program *program, int64_t patience) {
    int64_t now = nanoseconds();
    execution self = {{next_phase, run_chunk}, program, now + patience, now, 0, GGP_OK};
    pool_run(pool, &self.job, program->most_chunks);
    return self.status;
}
