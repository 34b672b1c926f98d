/* A GPU that is behind the host: queued work stays pending until something waits for it.
 * Results are still written at once. Only the answers of event and stream queries change. */
#include "standin.h"

/* A thread that asks this often with no work queued in between is spinning, which is waiting. */
#define POLLS_THAT_WAIT 1000

/* Work is numbered as it is queued, over all streams. */
struct timeline { cudaStream_t stream; int device; uint64_t queued, finished; };
struct dependency { struct position waiter, awaited; };

static _Atomic int depth;
static uint64_t last_ticket, all_finished, queued_on_unknown_stream[MAX_CARDS], device_finished[MAX_CARDS];
static struct timeline *timelines;
static struct dependency *dependencies;
static size_t timeline_count, dependency_count;

static void *grown(void *array, size_t count, size_t item) {
    void *larger = realloc(array, (count + 1) * item);
    if (!larger) abort();
    return larger;
}

static struct timeline *timeline_of(cudaStream_t stream, int device) {
    for (size_t i = 0; i < timeline_count; i++)
        if (timelines[i].stream == stream && timelines[i].device == device) return &timelines[i];
    timelines = grown(timelines, timeline_count, sizeof *timelines);
    timelines[timeline_count] = (struct timeline){stream, device};
    return &timelines[timeline_count++];
}

static struct position end_of(cudaStream_t stream) {
    int device = device_of(stream);
    if (stream == cudaStreamLegacy) stream = NULL;
    uint64_t known = timeline_of(stream, device)->queued, unknown = queued_on_unknown_stream[device];
    return (struct position){stream, device, known > unknown ? known : unknown};
}

static struct position queue(cudaStream_t stream) {
    struct position end = end_of(stream);
    end.ticket = timeline_of(end.stream, end.device)->queued = ++last_ticket;
    return end;
}

static bool is_pending(struct position at) {
    return at.ticket > all_finished && at.ticket > device_finished[at.device]
        && at.ticket > timeline_of(at.stream, at.device)->finished;
}

static void set_finished(struct position at) {
    if (is_pending(at)) timeline_of(at.stream, at.device)->finished = at.ticket;
}

/* Finished work has waited for what it depends on. That is older, so one pass backwards does. */
static void finish_dependencies(void) {
    for (size_t i = dependency_count; i--;)
        if (!is_pending(dependencies[i].waiter)) set_finished(dependencies[i].awaited);
    size_t kept = 0;
    for (size_t i = 0; i < dependency_count; i++)
        if (is_pending(dependencies[i].awaited)) dependencies[kept++] = dependencies[i];
    dependency_count = kept;
}

void gpumem_lag(int change) {
    lock();
    if (!(depth += change)) {
        all_finished = last_ticket;
        timeline_count = dependency_count = 0;
    }
    unlock();
}

void lag_queue(cudaStream_t stream) {
    if (!depth) return;
    lock();
    if (stream == UNKNOWN_STREAM) queued_on_unknown_stream[current_device] = ++last_ticket;
    else queue(stream);
    unlock();
}

struct position lag_end_of(cudaStream_t stream) {
    if (!depth) return (struct position){0};
    lock();
    struct position end = end_of(stream);
    unlock();
    return end;
}

void lag_depend(cudaStream_t stream, struct position awaited) {
    if (!depth) return;
    lock();
    if (is_pending(awaited)) {
        dependencies = grown(dependencies, dependency_count, sizeof *dependencies);
        dependencies[dependency_count++] = (struct dependency){queue(stream), awaited};
    }
    unlock();
}

void lag_wait(struct position at) {
    if (!depth) return;
    lock();
    set_finished(at);
    finish_dependencies();
    unlock();
}

void lag_wait_for_device(void) {
    if (!depth) return;
    lock();
    device_finished[current_device] = last_ticket;
    finish_dependencies();
    unlock();
}

int lag_query(struct position at) {
    static __thread uint64_t polls, polled_at;
    if (!depth) return 0;
    lock();
    bool pending = is_pending(at);
    if (polled_at != last_ticket) polls = 0;
    polled_at = last_ticket;
    unlock();
    if (!pending) return 0;
    if (++polls < POLLS_THAT_WAIT) return cudaErrorNotReady;
    polls = 0;
    lag_wait(at);
    return 0;
}
