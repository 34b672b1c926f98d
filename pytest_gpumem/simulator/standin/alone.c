/* NCCL for a rank that plays alone. It takes every other rank to send what it sends itself, marks
 * the result, and never waits. */
#include "collectives.h"

/* For a batch. DDP's buckets of 25 MiB fit, and the layers of a large model cost no time. */
#define GUESS_LIMIT (32 * MiB)

#define EACH(o) for (const struct operation *o = batch->operations; o < batch->operations + batch->count; o++)

static bool is_played(const struct operation *o) { return o->communicator->alone && o->call != JOIN; }

static bool needs_absent_rank(const struct operation *o) {
    bool one_sender = o->call == RECEIVE || shapes[o->call].from_root;
    return !(one_sender && o->peer == o->communicator->rank);
}

static bool is_own(const struct operation *o, enum call call, const struct communicator *communicator) {
    return o->call == call && o->communicator == communicator && o->peer == communicator->rank;
}

/* How many of the batch's operations before `o` make the same call to the same peer. */
static int turn_of(const struct batch *batch, const struct operation *o) {
    int turn = 0;
    for (const struct operation *earlier = batch->operations; earlier < o; earlier++)
        turn += earlier->call == o->call && earlier->communicator == o->communicator && earlier->peer == o->peer;
    return turn;
}

/* torch builds an all-to-all from sends and receives, and a gather into a list from broadcasts. So
 * this rank's own part in the batch shows what an absent one would send in `o`. NULL if it has none. */
static const struct operation *own_part(const struct batch *batch, const struct operation *o) {
    int turn = turn_of(batch, o);
    EACH(own)
        if (is_own(own, o->call == RECEIVE ? SEND : BROADCAST, o->communicator) && !turn--)
            return unit_of(own) == unit_of(o) ? own : NULL;
    return NULL;
}

/* The unit that each rank is taken to send here, or NULL if there is no telling. */
static const char *source_of(const struct batch *batch, const struct operation *o) {
    if (o->call == RECEIVE || (o->call == BROADCAST && needs_absent_rank(o))) {
        const struct operation *own = own_part(batch, o);
        return own ? own->from : o->from == o->to ? o->from : NULL;
    }
    if (o->call == SCATTER && needs_absent_rank(o)) return NULL;
    return (const char *)o->from + (shapes[o->call].sends_each ? o->communicator->rank * unit_of(o) : 0);
}

static void deliver(const struct operation *o, const char *source) {
    size_t unit = unit_of(o), size = bytes_received(o);
    double scale = 1;
    enum knowledge knowledge = source ? worse(values_before_send(source, unit), read_scale(o, &scale)) : UNKNOWN;
    if (needs_absent_rank(o)) {
        values_absent_ranks();
        knowledge = worse(knowledge, GUESSED);
    }
    if (!values_before_receive(o->to, size, knowledge)) return;
    if (shapes[o->call].reduces) return reduce_copies(o, source, scale);
    for (char *to = o->to; to < (char *)o->to + size; to += unit)
        if (to != source) memmove(to, source, unit);
}

int play_alone(const struct batch *batch) {
    size_t to_guess = 0;
    EACH(o) {
        if (!is_played(o)) continue;
        if (needs_absent_rank(o)) to_guess += bytes_received(o);
        else if (o->call == RECEIVE && !own_part(batch, o))
            return nccl_fail(NCCL_INVALID_USAGE, "rank %d receives %zu bytes from itself, and sends itself none of that size in the same group", o->peer, unit_of(o));
    }
    EACH(o)
        if (is_played(o) && bytes_received(o)) deliver(o, to_guess > GUESS_LIMIT ? NULL : source_of(batch, o));
    return 0;
}
