/* Device memory that another process maps. It is charged to its owner alone.
 *
 * Device memory is private to its process, so an allocation moves into a file when it is first
 * exported. Behind it lies a byte for each 512, in which the processes say what they know of a
 * tensor's values (see values/between_processes.py). */
#include "standin.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#define GRAIN 512 /* torch's tensors start at multiples of this */

struct shared { struct file_address file; uint64_t offset; size_t size; unsigned char *states; };
struct handle { struct file_address file; uint64_t offset; size_t size; };

static int exports = -1;
static uint64_t exports_size;

static size_t data_length(size_t size) { return ROUND_UP(size, (size_t)getpagesize()); }
static size_t states_length(size_t size) { return data_length(size / GRAIN + 1); }

/* multiprocessing's queues export from a thread of their own, while the program goes on writing to
 * the same allocation. A write during the move would be lost, so it faults, and waits here. */
static struct { char *_Atomic start; _Atomic size_t size; _Atomic bool under_way; struct sigaction previous; } move;

static void wait_for_move(int number, siginfo_t *fault, void *context) {
    if (fault->si_code == SEGV_ACCERR && (size_t)((char *)fault->si_addr - move.start) < move.size) {
        while (move.under_way) usleep(100);
        return;
    }
    sigaction(SIGSEGV, &move.previous, NULL);
    if (fault->si_code <= 0) raise(SIGSEGV); /* a real fault happens again by itself */
}

static void hold_writers(struct region *region) {
    struct sigaction ours = {.sa_sigaction = wait_for_move, .sa_flags = SA_SIGINFO | SA_ONSTACK}, before;
    sigaction(SIGSEGV, &ours, &before);
    if (before.sa_sigaction != wait_for_move) move.previous = before;
    move.start = region->start;
    move.size = data_length(region->size);
    move.under_way = true;
    mprotect(region->start, region->size, PROT_READ);
}

/* Pages that were never touched are left out, so that a large model still takes no RAM. */
static bool copy_touched(const char *start, size_t length, uint64_t offset) {
    static const uint64_t in_ram_or_swap = (uint64_t)3 << 62;
    size_t page = getpagesize();
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    uint64_t entries[512];
    bool copied = true, listed = false;
    for (size_t i = 0; copied && i < length / page; i++) {
        const char *at = start + i * page;
        if (i % 512 == 0) listed = pread(pagemap, entries, sizeof entries, (uintptr_t)at / page * sizeof *entries) == sizeof entries;
        if (listed && !(entries[i % 512] & in_ram_or_swap)) continue;
        if (*at || memcmp(at, at + 1, page - 1)) copied = file_write(exports, at, page, offset + i * page);
    }
    if (pagemap >= 0) close(pagemap);
    return copied;
}

static struct shared *describe(int file, struct handle handle) {
    struct shared *shared = malloc(sizeof *shared);
    void *states = mmap(NULL, states_length(handle.size), PROT_READ | PROT_WRITE, MAP_SHARED, file, handle.offset + data_length(handle.size));
    if (shared && states != MAP_FAILED) {
        *shared = (struct shared){handle.file, handle.offset, handle.size, states};
        return shared;
    }
    free(shared);
    return NULL;
}

static bool move_into_file(struct region *region) {
    size_t length = data_length(region->size);
    uint64_t offset = exports_size;
    if (exports < 0 && (exports = memfd_create("pytest-gpumem-ipc", MFD_CLOEXEC)) < 0) return false;
    if (ftruncate(exports, exports_size += length + states_length(region->size))) return false;
    hold_writers(region);
    if (copy_touched(region->start, length, offset)
        && mmap(region->start, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, exports, offset) != MAP_FAILED)
        region->owner = describe(exports, (struct handle){file_address_of(exports), offset, region->size});
    mprotect(region->start, length, PROT_READ | PROT_WRITE);
    move.under_way = false;
    return region->owner;
}

void ipc_forget(struct region *region) {
    struct shared *shared = region->owner;
    if (!shared) return;
    if (region->start == move.start) move.size = 0;
    if (region->kind == DEVICE) file_discard(exports, data_length(shared->size) + states_length(shared->size), shared->offset);
    munmap(shared->states, states_length(shared->size));
    free(shared);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *out, void *address) {
    TRY(enter());
    lock();
    struct region *region = region_at(address);
    int status = !out || !region || region->kind != DEVICE ? cudaErrorInvalidValue
        : region->owner || move_into_file(region) ? 0 : cudaErrorMemoryAllocation;
    if (!status) {
        struct shared *shared = region->owner;
        memset(out, 0, sizeof *out);
        memcpy(out, &(struct handle){shared->file, shared->offset, shared->size}, sizeof(struct handle));
    }
    unlock();
    return status ? fail(status) : 0;
}

cudaError_t cudaIpcOpenMemHandle(void **out, cudaIpcMemHandle_t given, unsigned flags) {
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    TRY(enter());
    if (handle.file.pid == getpid()) return fail(cudaErrorDeviceUninitialized); /* as CUDA answers its owner */
    int file = out ? file_open(handle.file) : -1;
    if (file < 0) return fail(cudaErrorInvalidResourceHandle);
    void *start = mmap(NULL, handle.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, handle.offset);
    struct region region = {start, handle.size, IMPORTED, current_device, start == MAP_FAILED ? NULL : describe(file, handle)};
    close(file);
    lock();
    bool added = region.owner && region_add(region);
    unlock();
    *out = added ? start : NULL;
    return added ? 0 : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaIpcCloseMemHandle(void *start) {
    lock();
    struct region *region = region_at(start);
    size_t size = region && region->start == start && region->kind == IMPORTED ? region->size : 0;
    if (size) {
        ipc_forget(region);
        region_remove(region);
    }
    unlock();
    return size ? munmap(start, size) : fail(cudaErrorInvalidValue);
}

/* Returns the state of the tensor at `address`, after setting it unless `state` is negative.
 * Returns -1 if that memory is not shared. */
int gpumem_ipc_state(const char *address, int state) {
    lock();
    struct region *region = region_at(address);
    struct shared *shared = region && (region->kind == DEVICE || region->kind == IMPORTED) ? region->owner : NULL;
    unsigned char *place = shared ? &shared->states[(address - region->start) / GRAIN] : NULL;
    if (place && state >= 0) *place = state;
    state = place ? *place : -1;
    unlock();
    return state;
}

/* Results are written as work is queued, so another process's event has nothing left to wait for. */
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *out, cudaEvent_t event) {
    if (!event) return fail(cudaErrorInvalidResourceHandle);
    memset(out, 0, sizeof *out);
    return 0;
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *out, cudaIpcEventHandle_t handle) {
    return cudaEventCreateWithFlags(out, cudaEventDisableTiming | cudaEventInterprocess);
}
