/* How ranks reach each other: through one sparse file for each communicator.
 *
 * The file starts with a list of its members. Each rank then has a log of its part in collectives,
 * which all read, and a log of sends to each peer. A message's pages are dropped once it is read. */
#include "collectives.h"
#include <errno.h>
#include <stddef.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define LOG_SIZE ((uint64_t)1 << 44)
#define BLOCK 4096

struct member { struct file_address mailbox; unsigned long machine; int card, ranks; bool present; };
struct header { struct envelope envelope; bool present, read_by[MAX_RANKS]; };

static _Atomic double timeout = 600; /* torch's default for NCCL */

void gpumem_nccl_set_timeout(double seconds) { timeout = seconds; }

static int file_failed(void) { return nccl_fail(NCCL_SYSTEM_ERROR, "a message between simulated ranks was lost: %s", strerror(errno)); }

int mailbox_create(unique_id *id) {
    int file = memfd_create("pytest-gpumem-nccl", MFD_CLOEXEC);
    if (file < 0) return file_failed();
    memset(id, 0, sizeof *id);
    id->mailbox = file_address_of(file);
    return 0;
}

/* An id keeps its file open for the ranks to find, which they no longer need to. */
void mailbox_retire(struct file_address origin) {
    lock();
    if (origin.pid == getpid() && file_is_held(origin)) close(origin.file);
    unlock();
}

/* `present` is written last, so that nobody reads half a record. */
static int publish(int file, const void *record, size_t present_at, uint64_t offset) {
    return file_write(file, record, present_at, offset) && file_write(file, &(bool){true}, 1, offset + present_at) ? 0 : file_failed();
}

static bool is_set(int file, uint64_t offset) {
    bool flag = false;
    return file_read(file, &flag, 1, offset) && flag;
}

static uint64_t member_at(int rank) { return rank * sizeof(struct member); }

static struct member member_of(struct communicator *communicator, int rank) {
    struct member member = {0};
    if (is_set(communicator->file, member_at(rank) + offsetof(struct member, present)))
        file_read(communicator->file, &member, sizeof member, member_at(rank));
    return member;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int await_flag(struct communicator *communicator, uint64_t flag, int peer, const char *call) {
    double start = seconds();
    for (unsigned pause = 20; !is_set(communicator->file, flag); pause += pause < 2000 ? pause / 4 : 0) {
        TRY(check_communicator(communicator));
        struct member member = member_of(communicator, peer);
        if (member.present && !file_is_held(member.mailbox) && !is_set(communicator->file, flag))
            return nccl_fail(NCCL_REMOTE_ERROR, "rank %d of %d (process %d) has ended or left the communicator, while rank %d waits for it in %s",
                peer, communicator->ranks, member.mailbox.pid, communicator->rank, call);
        if (seconds() - start > timeout)
            return nccl_fail(NCCL_REMOTE_ERROR, "rank %d of %d did not arrive within %g s, while rank %d waits for it in %s",
                peer, communicator->ranks, (double)timeout, communicator->rank, call);
        usleep(pause);
    }
    return 0;
}

int mailbox_join(struct communicator *communicator) {
    if ((communicator->file = file_open(communicator->origin)) < 0)
        return nccl_fail(NCCL_REMOTE_ERROR, "this id is not from ncclGetUniqueId in a running process of this machine, or has been used already");
    if (communicator->alone) return 0;
    if (member_of(communicator, communicator->rank).present)
        return nccl_fail(NCCL_INVALID_USAGE, "rank %d has joined this communicator already", communicator->rank);
    struct member member = {file_address_of(communicator->file), strtoul(gpumem_ledger_address(), NULL, 10), card_of(communicator->device), communicator->ranks};
    return publish(communicator->file, &member, offsetof(struct member, present), member_at(communicator->rank));
}

int mailbox_await_ranks(struct communicator *communicator) {
    if (communicator->alone) return 0;
    for (int rank = 0; rank < communicator->ranks; rank++)
        TRY(await_flag(communicator, member_at(rank) + offsetof(struct member, present), rank, "ncclCommInitRank"));
    struct member own = member_of(communicator, communicator->rank);
    for (int rank = 0; rank < communicator->ranks; rank++) {
        struct member other = member_of(communicator, rank);
        if (other.ranks != own.ranks)
            return nccl_fail(NCCL_INVALID_USAGE, "rank %d counts %d ranks and rank %d counts %d", communicator->rank, own.ranks, rank, other.ranks);
        if (rank != communicator->rank && other.machine == own.machine && other.card == own.card)
            return nccl_fail(NCCL_INVALID_USAGE, "Duplicate GPU detected : rank %d and rank %d both on CUDA device %x000",
                communicator->rank, rank, card_bus(own.card));
    }
    return 0;
}

/* A rank that is alone keeps one log, and reads its own messages in place of its peers'. */
static uint64_t log_at(struct communicator *communicator, int from, int to) {
    return LOG_SIZE * (communicator->alone ? 1 : 1 + from * (MAX_RANKS + 1) + to - EVERYONE);
}

static size_t length_of(struct envelope envelope) { return BLOCK + ROUND_UP(envelope.size, BLOCK); }

int mailbox_post(struct communicator *communicator, int to, struct envelope envelope, const void *contents) {
    uint64_t *written = to == EVERYONE || communicator->alone ? &communicator->collectives_written : &communicator->peers[to].written;
    uint64_t offset = log_at(communicator, communicator->rank, to) + *written;
    *written += length_of(envelope);
    if (!file_write(communicator->file, contents, envelope.size, offset + BLOCK)) return file_failed();
    return publish(communicator->file, &(struct header){envelope}, offsetof(struct header, present), offset);
}

int mailbox_await(struct communicator *communicator, int from, bool collective, const char *call, struct message *message) {
    if (communicator->alone) from = 0;
    uint64_t *read = collective ? &communicator->peers[from].collectives_read : &communicator->peers[from].read;
    message->offset = log_at(communicator, from, collective ? EVERYONE : communicator->rank) + *read;
    TRY(await_flag(communicator, message->offset + offsetof(struct header, present), from, call));
    if (!file_read(communicator->file, &message->envelope, sizeof message->envelope, message->offset)) return file_failed();
    *read += length_of(message->envelope);
    return 0;
}

int mailbox_read(struct communicator *communicator, const struct message *message, void *to, size_t size, size_t offset) {
    return file_read(communicator->file, to, size, message->offset + BLOCK + offset) ? 0 : file_failed();
}

void mailbox_release(struct communicator *communicator, const struct message *message, bool collective) {
    if (collective && !communicator->alone) {
        bool read_by[MAX_RANKS];
        uint64_t flags = message->offset + offsetof(struct header, read_by);
        if (!file_write(communicator->file, &(bool){true}, 1, flags + communicator->rank)) return;
        if (!file_read(communicator->file, read_by, communicator->ranks, flags) || memchr(read_by, false, communicator->ranks)) return;
    }
    file_discard(communicator->file, length_of(message->envelope), message->offset);
}
