/* The simulated machine: its cards, the ones this process may see, and its primary contexts. */
#include "standin.h"
#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

struct machine machine;
__thread int current_device;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic enum { FRESH, READY, FORKED } state;
static int visible[MAX_CARDS], visible_count;
static _Atomic bool has_context[MAX_CARDS]; /* an element's address is its context's handle */

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* As on a real machine, a child forked after CUDA was initialised can never use it. */
static void after_fork(void) {
    if (state == READY) state = FORKED;
    ledger_forget_parent();
    unlock();
}

__attribute__((constructor)) static void start(void) {
    const char *text = getenv("PYTEST_GPUMEM_MACHINE");
    struct machine m;
    if (!text || 14 != sscanf(text, "%d %d %d %d %d %d %d %d %d %d %zu %zu %zu %95[^\n]", &m.cards,
            &m.major, &m.minor, &m.multiprocessors, &m.threads_per_multiprocessor,
            &m.blocks_per_multiprocessor, &m.shared_per_multiprocessor, &m.l2_cache,
            &m.peer_access, &m.old_driver, &m.memory, &m.driver_bytes, &m.context_bytes, m.name)
        || m.cards > MAX_CARDS)
        return;
    machine = m;
    ledger_attach();
    pthread_atfork(lock, unlock, after_fork);
}

/* The same on every run, and different from the first digit on, since UUIDs get abbreviated. */
void card_uuid(int card, unsigned char bytes[16]) {
    memcpy(bytes, "\0simulated-card\0", 16);
    bytes[0] = card << 4 | 0xa;
    bytes[15] = card;
}

void card_uuid_text(int card, char text[41]) {
    unsigned char bytes[16];
    card_uuid(card, bytes);
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", bytes[i]);
}

int card_bus(int card) { return 0x10 + card; }

/* The card that an entry of CUDA_VISIBLE_DEVICES names, or -1. */
static int card_named(const char *entry, size_t length) {
    if (strncmp(entry, "GPU-", 4)) {
        char *end;
        long index = strtol(entry, &end, 10);
        return end > entry && index >= 0 && index < machine.cards ? index : -1;
    }
    int found = -1;
    for (int card = 0; card < machine.cards; card++) {
        char uuid[41];
        card_uuid_text(card, uuid);
        if (strncmp(uuid, entry, length)) continue;
        if (found >= 0) return -1;
        found = card;
    }
    return found;
}

/* The list ends at its first invalid entry, and a card named twice voids all of it. */
static int read_visible_devices(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int count = 0;
    if (!list) {
        for (; count < machine.cards; count++) visible[count] = count;
        return count;
    }
    for (unsigned seen = 0;; list++) {
        list += strspn(list, " ");
        int card = card_named(list, strcspn(list, ", "));
        if (card < 0) return count;
        if (seen & 1u << card) return 0;
        seen |= 1u << card;
        visible[count++] = card;
        if (!(list = strchr(list, ','))) return count;
    }
}

int initialise(void) {
    if (machine.old_driver) return fail(cudaErrorInsufficientDriver);
    if (state == FRESH) {
        lock();
        if (state == FRESH) visible_count = read_visible_devices();
        state = READY;
        unlock();
    }
    if (state == FORKED) return fail(cudaErrorInitializationError);
    return visible_count ? 0 : fail(cudaErrorNoDevice);
}

int check_device(int device) {
    TRY(initialise());
    return device >= 0 && device < visible_count ? 0 : fail(cudaErrorInvalidDevice);
}

int card_of(int device) { return visible[device]; }

static void *idle(void *unused) {
    for (;;) pause();
}

/* Signals are left to the program's own threads. */
bool start_thread(void *(*body)(void *), const char *name) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = !pthread_create(&thread, NULL, body, NULL);
    if (started) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

int open_context(int device) {
    TRY(check_device(device));
    if (has_context[device]) return 0;
    lock();
    /* The driver starts a thread for each context, by which one can be found where NVML is blind. */
    if (!has_context[device] && (has_context[device] = ledger_charge(card_of(device), machine.context_bytes)))
        start_thread(idle, "cuda-EvtHandlr");
    unlock();
    return has_context[device] ? 0 : fail(cudaErrorMemoryAllocation);
}

int enter(void) {
    TRY(open_context(current_device));
    return sticky_error ? fail(sticky_error) : 0;
}

cudaError_t cudaGetDeviceCount(int *count) {
    int status = initialise();
    *count = status ? 0 : visible_count;
    return status;
}

cudaError_t cudaGetDevice(int *device) {
    TRY(initialise());
    *device = current_device;
    return 0;
}

/* Since CUDA 12 this creates the context, which is why torch takes care over calling it. */
cudaError_t cudaSetDevice(int device) {
    TRY(open_context(device));
    current_device = device;
    return 0;
}

CUresult cuInit(unsigned flags) { return initialise(); }
CUresult cuDeviceGetCount(int *count) { return (int)cudaGetDeviceCount(count); }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    TRY(check_device(ordinal));
    *device = ordinal;
    return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    TRY(check_device(device));
    *flags = 0;
    *active = has_context[device];
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    TRY(open_context(device));
    *context = (CUcontext)&has_context[device];
    return 0;
}

/* The runtime keeps a reference of its own, so the context outlives this. */
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return check_device(device); }

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = has_context[current_device] ? (CUcontext)&has_context[current_device] : NULL;
    return 0;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    uintptr_t device = (uintptr_t)context - (uintptr_t)has_context;
    if (!context) return 0;
    if (device >= MAX_CARDS) return CUDA_ERROR_INVALID_CONTEXT;
    current_device = device;
    return 0;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    if (!has_context[current_device]) return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_device;
    return 0;
}
