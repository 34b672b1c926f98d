/* Receives that have been posted and whose message has not been read. Those of one batch share a
 * ticket, by which they are awaited. A peer's messages go to its receives in the order posted. */
#include "collectives.h"
#include <pthread.h>

static struct receive { struct receive *next; uint64_t ticket; struct operation operation; } *posted;
/* Not the stand-in's own lock, since reading a message calls the listeners. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

int receive_post(const struct operation *operation, uint64_t ticket) {
    TRY(check_communicator(operation->communicator));
    struct receive *receive = malloc(sizeof *receive), **end = &posted;
    if (!receive) return nccl_fail(NCCL_SYSTEM_ERROR, "the host is out of memory");
    *receive = (struct receive){NULL, ticket, *operation};
    pthread_mutex_lock(&mutex);
    while (*end) end = &(*end)->next;
    *end = receive;
    pthread_mutex_unlock(&mutex);
    return 0;
}

static void drop(struct receive **link) {
    struct receive *receive = *link;
    *link = receive->next;
    free(receive);
}

void receives_cancel(uint64_t ticket) {
    pthread_mutex_lock(&mutex);
    for (struct receive **link = &posted; *link;)
        if ((*link)->ticket == ticket) drop(link);
        else link = &(*link)->next;
    pthread_mutex_unlock(&mutex);
}

static bool is_next(const struct receive *receive) {
    const struct operation *o = &receive->operation;
    for (const struct receive *earlier = posted; earlier != receive; earlier = earlier->next)
        if (earlier->operation.communicator == o->communicator && earlier->operation.peer == o->peer) return false;
    return !o->communicator->error && mailbox_has_send(o->communicator, o->peer);
}

/* Reads all that has arrived, under any ticket. Gives a receive that `ticket` still waits for.
 * One that fails stays, so that whoever waits for it gets its communicator's error. */
static bool deliver_arrived(uint64_t ticket, struct operation *outstanding) {
    bool found = false;
    pthread_mutex_lock(&mutex);
    for (struct receive **link = &posted; *link;) {
        const struct operation *o = &(*link)->operation;
        int status = is_next(*link) ? complete_receive(o) : NCCL_IN_PROGRESS;
        if (!status) {
            drop(link);
            continue;
        }
        if (status != NCCL_IN_PROGRESS) break_communicator(o->communicator, status);
        if ((*link)->ticket == ticket && !found) *outstanding = *o, found = true;
        link = &(*link)->next;
    }
    pthread_mutex_unlock(&mutex);
    return found;
}

int receives_finish(uint64_t ticket, bool waits) {
    struct wait wait = {0};
    struct operation o;
    int status = 0, peer = EVERYONE;
    while (!status && deliver_arrived(ticket, &o)) {
        if (o.peer != peer) wait.peer_has_left = false, peer = o.peer;
        o.communicator->users++;
        if (!(status = check_communicator(o.communicator)))
            status = waits ? mailbox_pause_for_send(o.communicator, o.peer, &wait) : NCCL_IN_PROGRESS;
        o.communicator->users--;
    }
    wait_end(&wait);
    if (!status || status == NCCL_IN_PROGRESS) return status;
    receives_cancel(ticket);
    return break_communicator(o.communicator, status);
}

int gpumem_nccl_finish(uint64_t ticket, int waits) {
    values_before_batch();
    return receives_finish(ticket, waits);
}

void gpumem_nccl_cancel(uint64_t ticket) { receives_cancel(ticket); }
