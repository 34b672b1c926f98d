/* Streams, events and graph capture. Work is finished as soon as it is queued (but see lag.c).
 * Capture keeps CUDA's rules, so code that cannot be captured on a real GPU fails here too. */
#include "standin.h"

struct CUuserObject_st { void *data; cudaHostFn_t destroy; _Atomic long references; };
struct owned { struct owned *next; cudaUserObject_t object; unsigned references; };
struct CUgraph_st { size_t nodes; struct owned *objects; struct nodes *lists; };
struct CUgraphExec_st { struct owned *objects; };
struct CUstream_st { unsigned flags; int priority, device; unsigned long long capture; struct nodes *ends; };
struct CUevent_st { unsigned flags; bool recorded, bounds_collective; int polls, device; cudaStream_t stream; double milliseconds; unsigned long long capture; struct nodes *ends; struct position position; };

/* Streams and events name a capture by its id, which stops matching once it has ended. */
static struct capture {
    unsigned long long id;
    cudaStream_t origin;
    int device;
    enum cudaStreamCaptureMode mode;
    const void *thread;
    bool invalidated;
    uint64_t launches_before;
    cudaGraph_t graph;
} captures[64];
#define EACH_CAPTURE(c) for (struct capture *c = captures; c < captures + sizeof captures / sizeof *c; c++)

static _Atomic int open_captures, executable_graphs;
static cudaEvent_t latest_event; /* under the lock, since any thread may destroy it */
static __thread cudaStream_t after_collective = UNKNOWN_STREAM;
static __thread enum cudaStreamCaptureMode thread_mode; /* its address identifies the thread */

static bool is_default(cudaStream_t stream) { return (uintptr_t)stream <= (uintptr_t)cudaStreamPerThread; }

int device_of(cudaStream_t stream) { return is_default(stream) ? current_device : stream->device; }

static struct capture *capture_with(unsigned long long id) {
    if (id) EACH_CAPTURE(capture) if (capture->id == id) return capture;
    return NULL;
}

static struct capture *capture_of(cudaStream_t stream) {
    return open_captures && !is_default(stream) ? capture_with(stream->capture) : NULL;
}

static int invalidate(struct capture *capture, int error) {
    capture->invalidated = true;
    return fail(error);
}

bool capturing(cudaStream_t stream) { return capture_of(stream); }

static __thread cudaStream_t library_stream;

void library_runs_on(cudaStream_t stream) { library_stream = open_captures ? stream : NULL; }

void capture_node(cudaStream_t stream) {
    if (stream == UNKNOWN_STREAM) stream = library_stream;
    struct capture *capture = capture_of(stream);
    if (capture) stream->ends = nodes_after(&capture->graph->lists, stream->ends);
}

/* torch records an event behind each collective, and its second backend one in front too. It polls
 * them in `wait()` only because its watchdog is off (see process_groups.py), which must neither
 * spoil a capture nor end a lag. */
void collective_runs_on(cudaStream_t stream) {
    lock();
    if (latest_event && latest_event->stream == stream) latest_event->bounds_collective = true;
    unlock();
    after_collective = stream;
}

/* For the calls that CUDA deems unsafe while a capture is under way. */
int forbid_during_capture(void) {
    if (!open_captures || thread_mode == cudaStreamCaptureModeRelaxed) return 0;
    EACH_CAPTURE(capture) {
        if (!capture->id || capture->mode == cudaStreamCaptureModeRelaxed) continue;
        bool both_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
        if (both_global || capture->thread == &thread_mode) return invalidate(capture, cudaErrorStreamCaptureUnsupported);
    }
    return 0;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return open_context(current_device);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
    TRY(enter());
    if (!(*out = malloc(sizeof **out))) return fail(cudaErrorMemoryAllocation);
    **out = (struct CUstream_st){flags, priority, current_device};
    return 0;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags) { return cudaStreamCreateWithPriority(out, flags, 0); }
cudaError_t cudaStreamCreate(cudaStream_t *out) { return cudaStreamCreateWithPriority(out, 0, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    if (is_default(stream)) return fail(cudaErrorInvalidResourceHandle);
    if (library_stream == stream) library_stream = NULL;
    free(stream);
    return 0;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = is_default(stream) ? 0 : stream->priority;
    return 0;
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
    *flags = is_default(stream) ? 0 : stream->flags;
    return 0;
}

static int check_stream(cudaStream_t stream) {
    struct capture *capture = capture_of(stream);
    return capture ? invalidate(capture, cudaErrorStreamCaptureUnsupported) : enter();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    TRY(check_stream(stream));
    values_before_work();
    lag_wait(lag_end_of(stream));
    return 0;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    TRY(check_stream(stream));
    return lag_query(lag_end_of(stream));
}

/* This waits for every stream, so it spoils each capture on the device, whatever its thread or mode. */
cudaError_t cudaDeviceSynchronize(void) {
    int status = 0;
    if (open_captures) EACH_CAPTURE(capture)
        if (capture->id && capture->device == current_device) status = invalidate(capture, cudaErrorStreamCaptureUnsupported);
    TRY(status);
    TRY(forbid_during_capture());
    TRY(enter());
    values_before_work();
    lag_wait_for_device();
    return 0;
}

CUresult cuStreamSynchronize(CUstream stream) { return (int)cudaStreamSynchronize(stream); }
CUresult cuCtxSynchronize(void) { return (int)cudaDeviceSynchronize(); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    if (capturing(stream)) return refuse_runtime("cudaLaunchHostFunc during graph capture");
    TRY(enter());
    function(data);
    return 0;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *data, unsigned flags) {
    TRY(check_stream(stream));
    callback(stream, cudaSuccess, data);
    return 0;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) {
    TRY(open_context(current_device));
    if (!(*out = malloc(sizeof **out))) return fail(cudaErrorMemoryAllocation);
    **out = (struct CUevent_st){flags};
    return 0;
}

cudaError_t cudaEventCreate(cudaEvent_t *out) { return cudaEventCreateWithFlags(out, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    lock();
    if (latest_event == event) latest_event = NULL;
    unlock();
    free(event);
    return 0;
}

/* Every kernel takes a millisecond. With the host's clock, autotuners would choose differently
 * from run to run, and memory figures would follow. Time never stands still: they divide by it. */
static double now(void) {
    static _Atomic uint64_t readings;
    return launches() + ++readings / 1024.0;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    if (!event) return fail(cudaErrorInvalidResourceHandle);
    TRY(error_for_destructors());
    event->position = lag_end_of(stream);
    event->milliseconds = now();
    event->recorded = true;
    event->device = device_of(stream);
    event->polls = 0;
    lock();
    event->stream = stream;
    event->bounds_collective = stream == after_collective;
    if (event->bounds_collective) after_collective = UNKNOWN_STREAM;
    latest_event = event;
    unlock();
    event->capture = capturing(stream) && !(flags & cudaEventRecordExternal) ? stream->capture : 0;
    event->ends = event->capture ? stream->ends : NULL;
    return 0;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }

static int check_event(cudaEvent_t event) {
    if (!event) return fail(cudaErrorInvalidResourceHandle);
    struct capture *capture = capture_with(event->capture);
    if (capture) return invalidate(capture, cudaErrorCapturedEvent);
    return sticky_error ? fail(sticky_error) : 0;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    TRY(check_event(event));
    lag_wait(event->position);
    return 0;
}

/* torch glances at a collective as it queues it. Were it done by then, `wait()` would not make the
 * current stream depend on it. So in a lag it is pending for a few polls, and the lag outlasts them. */
#define GLANCES 4

cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (event && event->bounds_collective && !sticky_error)
        return !event->capture && event->polls++ < GLANCES ? lag_query(event->position) : 0;
    TRY(check_event(event));
    return lag_query(event->position);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!start || !end || !start->recorded || !end->recorded || start->device != end->device || (start->flags | end->flags) & cudaEventDisableTiming)
        return fail(cudaErrorInvalidResourceHandle);
    TRY(lag_query(start->position));
    TRY(lag_query(end->position));
    *milliseconds = end->milliseconds - start->milliseconds;
    return 0;
}

/* Waiting for a captured event draws the stream into that capture. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (!event) return fail(cudaErrorInvalidResourceHandle);
    struct capture *capture = is_default(stream) ? NULL : capture_with(event->capture);
    if (capture) {
        stream->ends = nodes_of_both(&capture->graph->lists, stream->capture == capture->id ? stream->ends : NULL, event->ends);
        stream->capture = capture->id;
    }
    lag_depend(stream, event->position);
    return 0;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    static unsigned long long last_id;
    TRY(enter());
    if (is_default(stream)) return fail(cudaErrorStreamCaptureUnsupported);
    if (capturing(stream)) return fail(cudaErrorIllegalState);
    cudaGraph_t graph = calloc(1, sizeof *graph);
    lock();
    if (graph) EACH_CAPTURE(capture) {
        if (capture->id) continue;
        stream->capture = ++last_id;
        stream->ends = NULL;
        *capture = (struct capture){last_id, stream, stream->device, mode, &thread_mode, false, launches(), graph};
        open_captures++;
        break;
    }
    unlock();
    if (capturing(stream)) return 0;
    free(graph);
    return fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    struct capture *capture = capture_of(stream);
    if (!capture) return fail(cudaErrorIllegalState);
    if (capture->origin != stream) return invalidate(capture, cudaErrorStreamCaptureUnmatched);
    lock();
    struct capture ended = *capture;
    capture->id = 0;
    open_captures--;
    unlock();
    ended.graph->nodes = launches() - ended.launches_before;
    *graph = ended.invalidated ? NULL : ended.graph;
    if (*graph) return 0;
    cudaGraphDestroy(ended.graph);
    return fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
    unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
    const cudaGraphEdgeData **edges,
#endif
    size_t *dependency_count) {
    TRY(open_context(current_device));
    struct capture *capture = capture_of(stream);
    *status = !capture ? cudaStreamCaptureStatusNone
        : capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = capture ? capture->graph : NULL;
    struct nodes *ends = capture ? stream->ends : NULL;
    if (dependencies) *dependencies = ends ? ends->items : NULL;
#if CUDART_VERSION >= 13000
    if (edges) *edges = NULL;
#endif
    if (dependency_count) *dependency_count = ends ? ends->count : 0;
    return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
#if CUDART_VERSION >= 13000
    return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
#else
    return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL);
#endif
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    if (nodes) return refuse_runtime("cudaGraphGetNodes, other than to count them,");
    *count = graph->nodes;
    return 0;
}

/* A user object lives while any graph or executable graph refers to it. torch's second NCCL backend
 * makes one for a capture, to learn when it may drop the events of the captured collectives. */
cudaError_t cudaUserObjectCreate(cudaUserObject_t *out, void *data, cudaHostFn_t destroy, unsigned references, unsigned flags) {
    if (!out || !destroy || !references) return fail(cudaErrorInvalidValue);
    if (!(*out = malloc(sizeof **out))) return fail(cudaErrorMemoryAllocation);
    **out = (struct CUuserObject_st){data, destroy, references};
    return 0;
}

cudaError_t cudaUserObjectRetain(cudaUserObject_t object, unsigned references) {
    if (!object || !references) return fail(cudaErrorInvalidValue);
    object->references += references;
    return 0;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned references) {
    if (!object || !references) return fail(cudaErrorInvalidValue);
    if ((object->references -= references) > 0) return 0;
    object->destroy(object->data);
    free(object);
    return 0;
}

static int own(struct owned **list, cudaUserObject_t object, unsigned references, bool moved) {
    struct owned *owned = malloc(sizeof *owned);
    if (!owned) return fail(cudaErrorMemoryAllocation);
    *owned = (struct owned){*list, object, references};
    *list = owned;
    return moved ? 0 : cudaUserObjectRetain(object, references);
}

static void disown(struct owned *list) {
    for (struct owned *next; list; list = next) {
        next = list->next;
        cudaUserObjectRelease(list->object, list->references);
        free(list);
    }
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned references, unsigned flags) {
    if (!graph || !object || !references) return fail(cudaErrorInvalidValue);
    return own(&graph->objects, object, references, flags & cudaGraphUserObjectMove);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    if (!graph) return 0;
    disown(graph->objects);
    nodes_free(graph->lists);
    free(graph);
    return 0;
}

/* The driver holds memory for each graph, by a rule that is not published. A few cost little, and
 * this many is where torch.compile warns of recording too many. */
#define FEW_GRAPHS 8

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) {
    TRY(enter());
    if (!graph) return fail(cudaErrorInvalidValue);
    if (!(*out = calloc(1, sizeof **out))) return fail(cudaErrorMemoryAllocation);
    for (struct owned *owned = graph->objects; owned; owned = owned->next) TRY(own(&(*out)->objects, owned->object, 1, false));
    if (++executable_graphs > FEW_GRAPHS) values_note("memory outside torch is not modelled: more than 8 CUDA graphs are alive");
    return 0;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(out, graph, flags);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    if (!executable) return 0;
    executable_graphs--;
    disown(executable->objects);
    free(executable);
    return 0;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) { return launch_kernel(NULL, stream); }
