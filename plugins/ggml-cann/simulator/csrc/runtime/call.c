/* What surrounds every vendor call: the lock, refusals, injected failures and the log. */
#include <fnmatch.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#include "../simulator.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static jmp_buf call_escape;

static struct Call {
    const char *name;
    jmp_buf *escape;
    Fault fault;
    size_t nbytes;
} call;

static struct {
    char pattern[128];
    long passes, times;
    aclError code;
} injection;

static bool tracing;
static FILE *recording;
static _Thread_local char recent_error[400];

jmp_buf *sim_lock(const char *name) {
    pthread_mutex_lock(&lock);
    call = (struct Call){.name = name, .escape = &call_escape};
    return &call_escape;
}

static aclError usual_failure(const char *name) {
    if (!strcmp(name, "kernel")) return ACL_ERROR_RT_AICORE_EXCEPTION;
    if (strstr(name, "Malloc")) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    return strstr(name, "aclnn") ? ACLNN_ERR_RUNTIME_ERROR : ACL_ERROR_RT_INTERNAL_ERROR;
}

aclError sim_injected(const char *name) {
    if (injection.times <= 0 || fnmatch(injection.pattern, name, 0)) return ACL_SUCCESS;
    if (injection.passes-- > 0) return ACL_SUCCESS;
    injection.times--;
    return injection.code ? injection.code : usual_failure(name);
}

void sim_admit(int needs) {
    if (!sim_machine.initialized) read_settings();
    call.fault = (Fault){sim_injected(call.name), "injected failure"};
    if (call.fault.code && !(needs & ALWAYS_ACTS)) longjmp(*call.escape, 1);
    if (needs & AFTER_INIT)
        require(sim_machine.initialized, ACL_ERROR_UNINITIALIZE, "aclInit has not been called");
    if ((needs & ON_DEVICE) == ON_DEVICE)
        require(sim_device() != NO_DEVICE, ACL_ERROR_RT_CONTEXT_NULL,
                "this thread has no current device");
}

void sim_refuse(aclError code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    call.fault.code = code;
    vsnprintf(call.fault.text, sizeof call.fault.text, format, arguments);
    va_end(arguments);
    longjmp(*call.escape, 1);
}

void catch_fault(void (*action)(void *), void *argument, Fault *fault) {
    const struct Call outer = call;
    jmp_buf escape;
    call.escape = &escape;
    if (!setjmp(escape))
        action(argument);
    else if (!fault->code)
        *fault = call.fault;
    call = outer;
}

void log_size(size_t nbytes) {
    call.nbytes = nbytes;
}

static void log_call(FILE *file) {
    fprintf(file, "%s\t%d\t%zu\t%d\t%s\n", call.name, sim_device(), call.nbytes, call.fault.code,
            call.fault.code ? call.fault.text : "");
}

aclError sim_leave(void) {
    const aclError status = call.fault.code;
    if (status)
        snprintf(recent_error, sizeof recent_error, "simulated %s: %s", call.name, call.fault.text);
    if (tracing) log_call(stderr);
    if (recording) log_call(recording);
    pthread_mutex_unlock(&lock);
    return status;
}

API const char *aclGetRecentErrMsg(void) {
    static _Thread_local char returned[sizeof recent_error];
    strcpy(returned, recent_error);
    recent_error[0] = '\0';
    return returned[0] ? returned : NULL;
}

API void sim_inject(const char *pattern, long nth, long times, aclError code) {
    pthread_mutex_lock(&lock);
    snprintf(injection.pattern, sizeof injection.pattern, "%s", pattern);
    injection.passes = nth - 1;
    injection.times = times;
    injection.code = code;
    pthread_mutex_unlock(&lock);
}

/* Ends the recording in progress and starts another, or none. The result is the ended one's text,
   valid until the next ends. */
API const char *sim_record(bool start) {
    static char *text, *finished;
    static size_t length;
    pthread_mutex_lock(&lock);
    if (recording) {
        fclose(recording);
        free(finished);
        finished = text;
    }
    recording = start ? open_memstream(&text, &length) : NULL;
    pthread_mutex_unlock(&lock);
    return finished;
}

/* Fills in the live objects of each Kind, then queued tasks, then bytes of device memory. */
API void sim_count(size_t counts[KINDS + 2]) {
    pthread_mutex_lock(&lock);
    for (Kind kind = 0; kind < KINDS; kind++) counts[kind] = count_objects(kind, NO_DEVICE);
    counts[KINDS] = counts[KINDS + 1] = 0;
    FOR_EACH(Stream, stream, STREAM) counts[KINDS] += stream->queued - stream->done;
    for (int device = 0; device < MAX_DEVICES; device++) counts[KINDS + 1] += used_bytes(device);
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void read_requests(void) {
    const char *failure = getenv("ACL_SIMULATOR_FAIL");
    char pattern[sizeof injection.pattern];
    long nth = 1;
    if (failure && sscanf(failure, "%127[^:]:%ld", pattern, &nth) > 0)
        sim_inject(pattern, nth, 1, 0);
    tracing = getenv("ACL_SIMULATOR_TRACE");
}
