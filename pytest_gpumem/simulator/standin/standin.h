/* A stand-in for the CUDA runtime, the driver, cuBLAS, NCCL and NVML, as far as memory is concerned.
 * Device memory is untouched host memory and kernels do nothing. Every call that these files do
 * not define gets a generated body that refuses it by name (see symbols.py).
 *
 * A "device" is a CUDA ordinal of this process; a "card" is NVML's index, the same for all. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_CARDS 16
#define MAX_PROCESSES 1024
#define MiB ((size_t)1 << 20)
#define PAGE (2 * MiB) /* the driver's unit of device memory */
#define ROUND_UP(size, unit) (((size) + (unit) - 1) / (unit) * (unit))

/* The runtime and the driver number their common errors alike, so one body serves both. */
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)

#pragma GCC visibility push(hidden)

/* machine.c */
extern struct machine {
    int cards, major, minor, multiprocessors, threads_per_multiprocessor, blocks_per_multiprocessor;
    int shared_per_multiprocessor, l2_cache, peer_access, old_driver;
    size_t memory, driver_bytes, context_bytes;
    char name[96];
} machine;
extern __thread int current_device;
void lock(void);
void unlock(void);
double monotonic_seconds(void);
bool start_thread(void *(*body)(void *), const char *name);
int initialise(void);
int check_device(int device);
int card_of(int device);
int open_context(int device); /* creates the primary context if need be */
int enter(void);              /* the same for the current device, then reports a sticky error */
void card_uuid(int card, unsigned char bytes[16]);
void card_uuid_text(int card, char text[41]);
int card_bus(int card);

/* errors.c */
extern int sticky_error;
int error_for_destructors(void);
int fail(int error); /* records `error` for cudaGetLastError and returns it */
int refuse(const char *call, int status);
int refuse_quietly(const char *call, int status);
int refuse_runtime(const char *call);
const char *refusal_or(const char *fallback);

/* ledger.c: call with the lock held */
struct holding { unsigned pid; size_t bytes; };
void ledger_attach(void);
void ledger_forget_parent(void);
bool ledger_charge(int card, size_t bytes);
void ledger_refund(int card, size_t bytes);
size_t ledger_used(int card);
unsigned ledger_holdings(int card, struct holding holdings[MAX_PROCESSES]);

/* regions.c: call with the lock held */
enum kind { DEVICE, POOLED, MAPPED, IMPORTED, MANAGED, PINNED, REGISTERED };
struct region { char *start; size_t size; enum kind kind; int device; void *owner; };
bool region_add(struct region region);
struct region *region_at(const void *address);
void region_remove(struct region *region);

/* memory.c */
extern size_t copy_limit;
bool is_cuda_memory(const void *start, size_t size);
void *map_untouched(size_t size, size_t alignment, int protection);
int allocate(void **out, size_t size, enum kind kind);
int release(void *start, bool host);

/* files.c */
struct file_address { int pid, file; uint64_t inode; };
struct file_address file_address_of(int file);
bool file_is_held(struct file_address address);
int file_open(struct file_address address);
bool file_read(int file, void *to, size_t size, uint64_t offset);
bool file_write(int file, const void *from, size_t size, uint64_t offset);
void file_discard(int file, size_t size, uint64_t offset);

/* ipc.c: call with the lock held */
void ipc_forget(struct region *region);

/* listeners.c */
enum knowledge { KNOWN, GUESSED, UNKNOWN };
void values_note(const char *text);
enum knowledge values_before_send(const void *start, size_t size);
bool values_before_receive(void *start, size_t size, enum knowledge knowledge); /* whether to write */
void values_absent_ranks(void);
bool values_captured(void *batch);
void values_before_work(void);
void values_before_batch(void);

/* pools.c: call with the lock held */
void pool_count(int device, int64_t change);

/* streams.c */
bool capturing(cudaStream_t stream);
int device_of(cudaStream_t stream);
int forbid_during_capture(void);
void collective_runs_on(cudaStream_t stream);
void library_runs_on(cudaStream_t stream); /* for this thread's launches on an UNKNOWN_STREAM */
void capture_node(cudaStream_t stream);    /* does nothing outside a capture */

/* nodes.c: a list never changes, and lives as long as the chain `all` that it was made in */
struct nodes { struct nodes *next; const struct nodes *parents; size_t count; cudaGraphNode_t items[]; };
struct nodes *nodes_after(struct nodes **all, const struct nodes *parents);
struct nodes *nodes_of_both(struct nodes **all, struct nodes *a, struct nodes *b);
void nodes_free(struct nodes *all);

/* lag.c */
#define UNKNOWN_STREAM ((cudaStream_t)-1) /* work that may be on any stream of the current device */
struct position { cudaStream_t stream; int device; uint64_t ticket; };
void lag_queue(cudaStream_t stream);
struct position lag_end_of(cudaStream_t stream);
void lag_depend(cudaStream_t stream, struct position awaited);
void lag_wait(struct position at);
void lag_wait_for_device(void);
int lag_query(struct position at); /* cudaErrorNotReady while the work up to there is pending */

/* loading.c */
int load_kernel(const void *kernel);

/* kernels.c */
int launch_kernel(const void *kernel, cudaStream_t stream);
int launch(void); /* work whose kernel and stream are not known */
uint64_t launches(void);

#pragma GCC visibility pop

/* ledger.c */
const char *gpumem_ledger_address(void);

/* values/dry_run.c */
void gpumem_values_launched(void);
int gpumem_values_withholds(void *host_destination, size_t size);
extern void (*gpumem_values_raw_copy)(void *to, const void *from, size_t overwritten, int skipped);

/* python.c. Python's functions are looked up by name, so that building needs none of its headers. */
#include <dlfcn.h>
#define PYTHON(result, name) ((result(*)())dlsym(RTLD_DEFAULT, #name))
long python_call(void *function, const char *format, ...); /* The format is a tuple's, as for Py_BuildValue. */
void python_raise_later(void); /* Move the current exception to the main thread's next line of Python. */
bool python_will_raise(void);
