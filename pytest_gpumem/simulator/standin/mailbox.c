/* How ranks reach each other: through one sparse file for each communicator.
 *
 * The file starts with a list of its members. Each rank then has a log of its part in collectives,
 * which all read, and a log of sends to each peer. A message's pages are dropped once it is read. */
#include "collectives.h"
#include <errno.h>
#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

#define LOG_SIZE ((uint64_t)1 << 44)
#define BLOCK 4096

/* Shorter waits are most of them, and are not worth a search for a deadlock. */
#define LONG_WAIT 0.05

/* `awaits` is the place of the flag that the rank is waiting for, or 0. */
struct member { struct file_address mailbox; unsigned long machine; int card, ranks; uint64_t awaits; bool present; };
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

static uint64_t log_at(int from, int to) { return LOG_SIZE * (1 + from * (MAX_RANKS + 1) + to - EVERYONE); }
static int writer_of(uint64_t offset) { return (offset / LOG_SIZE - 1) / (MAX_RANKS + 1); }

static void set_awaited(struct communicator *communicator, uint64_t flag) {
    file_write(communicator->file, &flag, sizeof flag, member_at(communicator->rank) + offsetof(struct member, awaits));
}

/* Whether each rank from this one on waits for the next, and the last for this one. Each is read
 * again after the flags, to be sure that all of them were waiting at the same time. */
static bool waits_in_a_circle(struct communicator *communicator) {
    struct { int rank; uint64_t flag; } circle[MAX_RANKS];
    int count = 0, rank = communicator->rank;
    do {
        uint64_t flag = member_of(communicator, rank).awaits;
        if (!flag || count == communicator->ranks) return false;
        circle[count].rank = rank;
        circle[count++].flag = flag;
        rank = writer_of(flag);
    } while (rank != communicator->rank);
    for (int i = 0; i < count; i++)
        if (is_set(communicator->file, circle[i].flag)) return false;
    for (int i = 0; i < count; i++)
        if (member_of(communicator, circle[i].rank).awaits != circle[i].flag) return false;
    return true;
}

/* The caller looks for its message again after each pause, so a peer's last one is never missed. */
static int pause_for(struct communicator *communicator, uint64_t flag, int peer, const char *call, struct wait *wait) {
    int rank = communicator->rank, ranks = communicator->ranks;
    TRY(check_communicator(communicator));
    struct member member = member_of(communicator, peer);
    if (wait->peer_has_left)
        return nccl_fail(NCCL_REMOTE_ERROR, "rank %d of %d (process %d) has ended or left the communicator, while rank %d waits for it in %s",
            peer, ranks, member.mailbox.pid, rank, call);
    wait->peer_has_left = member.present && !file_is_held(member.mailbox);
    if (wait_seconds(wait) > timeout)
        return nccl_fail(NCCL_REMOTE_ERROR, "rank %d of %d did not arrive within %g s, while rank %d waits for it in %s", peer, ranks, (double)timeout, rank, call);
    bool is_long = flag >= LOG_SIZE && wait_seconds(wait) > LONG_WAIT;
    if (is_long) set_awaited(communicator, flag);
    if (is_long && waits_in_a_circle(communicator))
        return nccl_fail(NCCL_INVALID_USAGE, "deadlock: rank %d of %d waits in %s for rank %d, which cannot go on before rank %d does", rank, ranks, call, peer, rank);
    /* A signal's handler may destroy the communicator, which waits for its users. */
    int is_user = flag >= LOG_SIZE;
    communicator->users -= is_user;
    bool goes_on = wait_pause(wait);
    communicator->users += is_user;
    TRY(check_communicator(communicator));
    if (is_long) set_awaited(communicator, 0);
    return goes_on ? 0 : nccl_fail(NCCL_SYSTEM_ERROR, "a signal interrupted rank %d, which was waiting for rank %d in %s", rank, peer, call);
}

static int await_flag(struct communicator *communicator, uint64_t flag, int peer, const char *call) {
    struct wait wait = {0};
    int status = 0;
    while (!status && !is_set(communicator->file, flag)) status = pause_for(communicator, flag, peer, call, &wait);
    wait_end(&wait);
    return status;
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

static size_t length_of(struct envelope envelope) { return BLOCK + ROUND_UP(envelope.size, BLOCK); }

int mailbox_post(struct communicator *communicator, int to, struct envelope envelope, const void *contents) {
    uint64_t *written = to == EVERYONE ? &communicator->collectives_written : &communicator->peers[to].written;
    uint64_t offset = log_at(communicator->rank, to) + *written;
    *written += length_of(envelope);
    if (!file_write(communicator->file, contents, envelope.size, offset + BLOCK)) return file_failed();
    return publish(communicator->file, &(struct header){envelope}, offsetof(struct header, present), offset);
}

static uint64_t flag_of_next_send(struct communicator *communicator, int from) {
    return log_at(from, communicator->rank) + communicator->peers[from].read + offsetof(struct header, present);
}

bool mailbox_has_send(struct communicator *communicator, int from) { return is_set(communicator->file, flag_of_next_send(communicator, from)); }

int mailbox_pause_for_send(struct communicator *communicator, int from, struct wait *wait) {
    return pause_for(communicator, flag_of_next_send(communicator, from), from, shapes[RECEIVE].name, wait);
}

int mailbox_await(struct communicator *communicator, int from, bool collective, const char *call, struct message *message) {
    uint64_t *read = collective ? &communicator->peers[from].collectives_read : &communicator->peers[from].read;
    message->offset = log_at(from, collective ? EVERYONE : communicator->rank) + *read;
    TRY(await_flag(communicator, message->offset + offsetof(struct header, present), from, call));
    if (!file_read(communicator->file, &message->envelope, sizeof message->envelope, message->offset)) return file_failed();
    *read += length_of(message->envelope);
    return 0;
}

int mailbox_read(struct communicator *communicator, const struct message *message, void *to, size_t size, size_t offset) {
    return file_read(communicator->file, to, size, message->offset + BLOCK + offset) ? 0 : file_failed();
}

void mailbox_release(struct communicator *communicator, const struct message *message, bool collective) {
    if (collective) {
        bool read_by[MAX_RANKS];
        uint64_t flags = message->offset + offsetof(struct header, read_by);
        if (!file_write(communicator->file, &(bool){true}, 1, flags + communicator->rank)) return;
        if (!file_read(communicator->file, read_by, communicator->ranks, flags) || memchr(read_by, false, communicator->ranks)) return;
    }
    file_discard(communicator->file, length_of(message->envelope), message->offset);
}
