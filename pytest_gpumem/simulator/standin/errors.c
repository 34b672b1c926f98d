/* Error state and text. A refused call is named in the text of the error that it returns. */
#include "standin.h"

int sticky_error;
static bool fails_destructors;
static __thread int last_error;
static __thread char refusal[256];

int fail(int error) { return last_error = error; }

int refuse_quietly(const char *call, int status) {
    snprintf(refusal, sizeof refusal,
        "%s is not supported on pytest-gpumem's simulated GPU; run this code on a real one", call);
    return status;
}

/* Many callers report only the status, or drop it, so the name goes to stderr as well. */
int refuse(const char *call, int status) {
    bool repeated = !strncmp(refusal, call, strlen(call)) && refusal[strlen(call)] == ' ';
    refuse_quietly(call, status);
    if (!repeated) fprintf(stderr, "%s\n", refusal);
    return status;
}

int refuse_runtime(const char *call) { return fail(refuse(call, cudaErrorNotSupported)); }
const char *refusal_or(const char *fallback) { return *refusal ? refusal : fallback; }

void gpumem_inject_error(int in_destructors) {
    sticky_error = cudaErrorIllegalAddress;
    fails_destructors |= in_destructors;
}

/* For the calls that torch makes as it frees a tensor, where an error aborts the process. */
int error_for_destructors(void) { return fails_destructors ? fail(sticky_error) : 0; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

/* Libraries match on these texts ("out of memory" above all), so they are CUDA's own. */
static const struct description { int error; const char *name, *driver_name, *text; } descriptions[] = {
#define ERROR(runtime, driver, text) {cudaError##runtime, "cudaError" #runtime, "CUDA_ERROR_" #driver, text}
    {cudaSuccess, "cudaSuccess", "CUDA_SUCCESS", "no error"},
    ERROR(InvalidValue, INVALID_VALUE, "invalid argument"),
    ERROR(MemoryAllocation, OUT_OF_MEMORY, "out of memory"),
    ERROR(InitializationError, NOT_INITIALIZED, "initialization error"),
    ERROR(InsufficientDriver, SYSTEM_DRIVER_MISMATCH, "CUDA driver version is insufficient for CUDA runtime version"),
    ERROR(NotReady, NOT_READY, "device not ready"),
    ERROR(NoDevice, NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(InvalidDevice, INVALID_DEVICE, "invalid device ordinal"),
    ERROR(DeviceUninitialized, INVALID_CONTEXT, "invalid device context"),
    ERROR(PeerAccessUnsupported, PEER_ACCESS_UNSUPPORTED, "peer access is not supported between these two devices"),
    ERROR(InvalidResourceHandle, INVALID_HANDLE, "invalid resource handle"),
    ERROR(IllegalState, ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    ERROR(SymbolNotFound, NOT_FOUND, "named symbol not found"),
    ERROR(IllegalAddress, ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(HostMemoryAlreadyRegistered, HOST_MEMORY_ALREADY_REGISTERED, "part or all of the requested memory range is already mapped"),
    ERROR(HostMemoryNotRegistered, HOST_MEMORY_NOT_REGISTERED, "pointer does not correspond to a registered memory region"),
    ERROR(NotSupported, NOT_SUPPORTED, "operation not supported"),
    ERROR(StreamCaptureUnsupported, STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR(StreamCaptureInvalidated, STREAM_CAPTURE_INVALIDATED, "operation failed due to a previous error during capture"),
    ERROR(StreamCaptureUnmatched, STREAM_CAPTURE_UNMATCHED, "the capture was not initiated in this stream"),
    ERROR(CapturedEvent, CAPTURED_EVENT, "operation not permitted on an event last recorded in a capturing stream"),
    ERROR(Unknown, UNKNOWN, "unknown error"),
};

static const struct description *describe(int error) {
    const struct description *entry = descriptions;
    while (entry->error != error && entry->error != cudaErrorUnknown) entry++;
    return entry;
}

const char *cudaGetErrorName(cudaError_t error) { return describe(error)->name; }

const char *cudaGetErrorString(cudaError_t error) {
    const char *text = describe(error)->text;
    return error == cudaErrorNotSupported ? refusal_or(text) : text;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = describe(error)->driver_name;
    return 0;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((int)error);
    return 0;
}

/* torch subscribes to the driver's log, to add it to its errors. This driver writes none. */
#if CUDA_VERSION >= 12090
CUresult cuLogsRegisterCallback(CUlogsCallback callback, void *data, CUlogsCallbackHandle *handle) {
    if (handle) *handle = (CUlogsCallbackHandle)descriptions;
    return 0;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) { return 0; }
#endif
