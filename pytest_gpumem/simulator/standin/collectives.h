/* NCCL. A call returns once its result has arrived, except a send, and a receive that is put off.
 * Not every build of torch comes with nccl.h, so the few constants needed are declared here. */
#pragma once
#include "standin.h"

#define MAX_RANKS 256 /* that really run; a rank that plays alone may be one of any number */
#define EVERYONE -1

enum { NCCL_CUDA_ERROR = 1, NCCL_SYSTEM_ERROR, NCCL_INTERNAL_ERROR, NCCL_INVALID_ARGUMENT, NCCL_INVALID_USAGE, NCCL_REMOTE_ERROR, NCCL_IN_PROGRESS };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, FIRST_SCALED_SUM };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, TYPES };

typedef union { char bytes[128]; struct file_address mailbox; } unique_id;

/* The factor of a sum whose terms are scaled first. */
struct scale { bool in_use; const void *on_device; double value; };

struct communicator {
    int ranks, rank, device;
    bool alone; /* the other ranks do not exist */
    bool suspended;
    _Atomic int error, users;
    char problem[256];
    size_t bytes; /* charged to the card unless suspended */
    int connected[7], connected_count;
    struct scale scales[64];
    int file;
    struct file_address origin;
    struct { uint64_t collectives_read, read, written; } peers[MAX_RANKS];
    uint64_t collectives_written;
};

/* What a rank says of the bytes that it sends. */
struct envelope { int call, type, reduction, root; enum knowledge knowledge; size_t unit, size; double scale; };
struct message { struct envelope envelope; uint64_t offset; };

enum call { ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, GATHER, BROADCAST, SCATTER, ALL_TO_ALL, SPLIT, SEND, RECEIVE, JOIN };

/* A unit is `count` elements. A call sends and receives one, or one for each rank. */
struct shape { const char *name; bool reduces, from_root, to_root, sends_each, receives_each; };

struct operation {
    enum call call;
    struct communicator *communicator;
    const void *from;
    void *to;
    size_t count;
    int type, reduction, peer; /* the peer of a collective is its root */
    cudaStream_t stream;
    struct scale scale;
};

struct batch { struct operation *operations; size_t count; };

/* Starts as zeros, and ends with `wait_end`. */
struct wait { double start; unsigned pause; bool peer_has_left, watches_signals; int signals_before; };

#pragma GCC visibility push(hidden)

/* communicators.c */
int nccl_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
int refuse_nccl(const char *call);
int check_communicator(struct communicator *communicator);
int break_communicator(struct communicator *communicator, int status);
int connect_peer(struct communicator *communicator, int peer);
int finish_joining(struct communicator *communicator);

/* mailbox.c */
int mailbox_create(unique_id *id);
void mailbox_retire(struct file_address origin);
int mailbox_join(struct communicator *communicator);
int mailbox_await_ranks(struct communicator *communicator);
int mailbox_post(struct communicator *communicator, int to, struct envelope envelope, const void *contents);
bool mailbox_has_send(struct communicator *communicator, int from);
int mailbox_pause_for_send(struct communicator *communicator, int from, struct wait *wait);
int mailbox_await(struct communicator *communicator, int from, bool collective, const char *call, struct message *message);
int mailbox_read(struct communicator *communicator, const struct message *message, void *to, size_t size, size_t offset);
void mailbox_release(struct communicator *communicator, const struct message *message, bool collective);

/* waits.c */
double wait_seconds(struct wait *wait);
bool wait_pause(struct wait *wait); /* false if a signal has ended the wait */
void wait_end(struct wait *wait);

/* receives.c */
int receive_post(const struct operation *operation, uint64_t ticket);
void receives_cancel(uint64_t ticket);
int receives_finish(uint64_t ticket, bool wait);

/* alone.c */
int play_alone(const struct batch *batch);

/* collectives.c */
extern const struct shape shapes[];
size_t unit_of(const struct operation *operation);
size_t bytes_received(const struct operation *operation);
enum knowledge worse(enum knowledge a, enum knowledge b);
enum knowledge read_scale(const struct operation *operation, double *scale);
int complete_receive(const struct operation *operation);
bool in_group(void);
int join_with_group(struct communicator *communicator);
int gather_on_host(struct communicator *communicator, const void *own, void *all, size_t size);

/* reductions.c */
size_t size_of_type(int type);
double number_at(const void *address, int type);
int reduce_messages(struct communicator *communicator, const struct message *messages, size_t offset, void *to);
void reduce_copies(const struct operation *operation, const void *own, double scale);

#pragma GCC visibility pop
