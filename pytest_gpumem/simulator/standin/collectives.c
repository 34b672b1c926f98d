/* NCCL's collectives, sends and receives, and groups of them.
 * All the calls of a group post what they send before any waits, so their order cannot deadlock. */
#include "collectives.h"

const struct shape shapes[] = {
    [ALL_REDUCE] = {"ncclAllReduce", .reduces = true},
    [REDUCE] = {"ncclReduce", .reduces = true, .to_root = true},
    [REDUCE_SCATTER] = {"ncclReduceScatter", .reduces = true, .sends_each = true},
    [ALL_GATHER] = {"ncclAllGather", .receives_each = true},
    [GATHER] = {"ncclGather", .to_root = true, .receives_each = true},
    [BROADCAST] = {"ncclBroadcast", .from_root = true},
    [SCATTER] = {"ncclScatter", .from_root = true, .sends_each = true},
    [ALL_TO_ALL] = {"ncclAlltoAll", .sends_each = true, .receives_each = true},
    [SPLIT] = {"ncclCommSplit", .receives_each = true},
    [SEND] = {"ncclSend"},
    [RECEIVE] = {"ncclRecv"},
};

static __thread struct batch group;
static __thread int group_depth;
static __thread uint64_t put_off; /* the ticket under which this thread's receives wait, or 0 */

bool in_group(void) { return group_depth; }

size_t unit_of(const struct operation *o) { return o->count * size_of_type(o->type); }

static size_t bytes_sent(const struct operation *o) {
    struct shape shape = shapes[o->call];
    if (o->call == RECEIVE || (shape.from_root && o->peer != o->communicator->rank)) return 0;
    return unit_of(o) * (shape.sends_each ? o->communicator->ranks : 1);
}

size_t bytes_received(const struct operation *o) {
    struct shape shape = shapes[o->call];
    bool is_root = o->peer == o->communicator->rank;
    if (o->call == SEND || (shape.to_root && !is_root)) return 0;
    bool in_place_already = o->from == o->to && (o->call == BROADCAST ? is_root : o->communicator->ranks == 1 && !o->scale.in_use);
    return in_place_already ? 0 : unit_of(o) * (shape.receives_each ? o->communicator->ranks : 1);
}

enum knowledge worse(enum knowledge a, enum knowledge b) { return a > b ? a : b; }

enum knowledge read_scale(const struct operation *o, double *scale) {
    enum knowledge knowledge = o->scale.on_device ? values_before_send(o->scale.on_device, size_of_type(o->type)) : KNOWN;
    *scale = !o->scale.in_use ? 1 : o->scale.on_device ? number_at(o->scale.on_device, o->type) : o->scale.value;
    return knowledge;
}

static int post(const struct operation *o) {
    struct communicator *communicator = o->communicator;
    struct envelope envelope = {o->call, o->type, o->reduction, o->peer, KNOWN, unit_of(o), bytes_sent(o)};
    bool wanted = communicator->ranks > 1 || o->call == SEND || bytes_received(o);
    if (envelope.size && o->call != SPLIT) envelope.knowledge = wanted ? values_before_send(o->from, envelope.size) : UNKNOWN;
    envelope.knowledge = worse(envelope.knowledge, read_scale(o, &envelope.scale));
    if (envelope.knowledge == UNKNOWN) envelope.size = 0;
    return mailbox_post(communicator, o->call == SEND ? o->peer : EVERYONE, envelope, o->from);
}

/* On a GPU these mistakes hang, or corrupt memory. */
static int check_match(const struct operation *o, int peer, struct envelope theirs) {
    int rank = o->communicator->rank;
    const char *name = shapes[o->call].name;
    if (theirs.call != (o->call == RECEIVE ? SEND : (int)o->call) || theirs.unit != unit_of(o))
        return nccl_fail(NCCL_INVALID_USAGE, "rank %d calls %s on %zu bytes, where rank %d calls %s on %zu",
            rank, name, unit_of(o), peer, shapes[theirs.call].name, theirs.unit);
    if (o->call != RECEIVE && theirs.root != o->peer)
        return nccl_fail(NCCL_INVALID_USAGE, "rank %d gives %s the root %d, and rank %d gives it %d", rank, name, o->peer, peer, theirs.root);
    if (shapes[o->call].reduces && (theirs.type != o->type || theirs.reduction != o->reduction))
        return nccl_fail(NCCL_INVALID_USAGE, "ranks %d and %d give %s different types or reductions", rank, peer, name);
    return 0;
}

static int deliver(const struct operation *o, const struct message *messages, int count) {
    struct communicator *communicator = o->communicator;
    struct shape shape = shapes[o->call];
    size_t unit = unit_of(o), size = bytes_received(o), offset = shape.sends_each ? communicator->rank * unit : 0;
    if (!size) return 0;
    enum knowledge knowledge = KNOWN;
    for (int i = 0; i < count; i++) knowledge = worse(knowledge, messages[i].envelope.knowledge);
    if (o->call != SPLIT && !values_before_receive(o->to, size, knowledge)) return 0;
    if (shape.reduces) return reduce_messages(communicator, messages, offset, o->to);
    if (!shape.receives_each) return mailbox_read(communicator, &messages[count > 1 ? o->peer : 0], o->to, unit, offset);
    for (int rank = 0; rank < communicator->ranks; rank++)
        TRY(mailbox_read(communicator, &messages[rank], (char *)o->to + rank * unit, unit, offset));
    return 0;
}

static int complete(const struct operation *o) {
    struct communicator *communicator = o->communicator;
    bool collective = o->call != RECEIVE;
    int count = collective ? communicator->ranks : 1;
    struct message messages[MAX_RANKS];
    for (int i = 0; i < count; i++) {
        int peer = collective ? i : o->peer;
        TRY(mailbox_await(communicator, peer, collective, shapes[o->call].name, &messages[i]));
        TRY(check_match(o, peer, messages[i].envelope));
    }
    TRY(deliver(o, messages, count));
    for (int i = 0; i < count; i++) mailbox_release(communicator, &messages[i], collective);
    return 0;
}

static int run_step(int (*step)(const struct operation *), const struct operation *o) {
    o->communicator->users++;
    int status = check_communicator(o->communicator);
    if (!status) status = step(o);
    o->communicator->users--;
    return status;
}

int complete_receive(const struct operation *o) { return run_step(complete, o); }

static int begin(const struct operation *o, uint64_t ticket) {
    struct communicator *communicator = o->communicator;
    if (o->call == JOIN) return communicator->error ? communicator->error : finish_joining(communicator);
    if (communicator->alone) return check_communicator(communicator);
    return o->call == RECEIVE ? receive_post(o, ticket) : run_step(post, o);
}

/* While `ticket` is not 0, this thread's receives return at once, and gpumem_nccl_finish waits. */
void gpumem_nccl_put_off(uint64_t ticket) { put_off = ticket; }

uint64_t gpumem_nccl_new_ticket(void) {
    static _Atomic uint64_t last;
    return ++last;
}

/* A failure leaves messages unread, so every communicator of the batch is of no more use. */
int gpumem_nccl_run(const struct batch *batch) {
    const struct operation *first = batch->operations, *end = first + batch->count;
    uint64_t ticket = put_off ? put_off : gpumem_nccl_new_ticket();
    int status = 0;
    values_before_batch();
    for (const struct operation *o = first; !status && o < end; o++) status = begin(o, ticket);
    if (!status) status = play_alone(batch);
    for (const struct operation *o = first; !status && o < end; o++)
        if (o->call < SEND && !o->communicator->alone) status = run_step(complete, o);
    if (status) receives_cancel(ticket);
    else if (!put_off) status = receives_finish(ticket, true);
    for (const struct operation *o = first; status && o < end; o++) break_communicator(o->communicator, status);
    return status;
}

/* A captured batch is kept, and runs at each replay of its graph. */
static int capture(struct batch batch) {
    struct batch *kept = malloc(sizeof *kept);
    if (!kept) return nccl_fail(NCCL_SYSTEM_ERROR, "the host is out of memory");
    *kept = batch;
    return values_captured(kept) ? 0 : refuse_nccl("NCCL in a graph that torch is not capturing");
}

int ncclGroupStart(void) {
    group_depth++;
    return 0;
}

int ncclGroupEnd(void) {
    if (!group_depth) return nccl_fail(NCCL_INVALID_USAGE, "ncclGroupEnd: not in a group call");
    if (--group_depth || !group.count) return 0;
    struct batch batch = group;
    group = (struct batch){0};
    cudaStream_t stream = batch.operations->stream;
    if (batch.operations->call != JOIN && batch.operations->call != SPLIT) collective_runs_on(stream);
    if (capturing(stream)) return capture(batch);
    int status = gpumem_nccl_run(&batch);
    free(batch.operations);
    return status;
}

static int add_to_group(struct operation operation) {
    struct operation *larger = realloc(group.operations, (group.count + 1) * sizeof operation);
    if (!larger) return nccl_fail(NCCL_SYSTEM_ERROR, "the host is out of memory");
    larger[group.count] = operation;
    group = (struct batch){larger, group.count + 1};
    ncclGroupStart();
    return ncclGroupEnd();
}

int join_with_group(struct communicator *communicator) { return add_to_group((struct operation){JOIN, communicator}); }

int gather_on_host(struct communicator *communicator, const void *own, void *all, size_t size) {
    return add_to_group((struct operation){SPLIT, communicator, own, all, size, UINT8});
}

static struct scale *scale_of(struct communicator *communicator, int reduction) {
    unsigned index = reduction - FIRST_SCALED_SUM;
    bool exists = index < sizeof communicator->scales / sizeof(struct scale) && communicator->scales[index].in_use;
    return exists ? &communicator->scales[index] : NULL;
}

static int submit(struct operation o) {
    struct communicator *communicator = o.communicator;
    const char *name = shapes[o.call].name;
    TRY(check_communicator(communicator));
    if (communicator->suspended) return nccl_fail(NCCL_INVALID_USAGE, "%s: the communicator is suspended", name);
    if (!size_of_type(o.type)) return nccl_fail(NCCL_INVALID_ARGUMENT, "%s: there is no type %d", name, o.type);
    if (o.peer < 0 || o.peer >= communicator->ranks)
        return nccl_fail(NCCL_INVALID_ARGUMENT, "%s: there is no rank %d of %d", name, o.peer, communicator->ranks);
    if ((unsigned)o.reduction >= FIRST_SCALED_SUM) {
        struct scale *scale = scale_of(communicator, o.reduction);
        if (!scale) return nccl_fail(NCCL_INVALID_ARGUMENT, "%s: there is no reduction %d", name, o.reduction);
        o.scale = *scale;
        o.reduction = SUM;
    }
    if (o.count > SIZE_MAX / 8 / communicator->ranks || !is_cuda_memory(o.from, bytes_sent(&o)) || !is_cuda_memory(o.to, bytes_received(&o)))
        return nccl_fail(NCCL_INVALID_ARGUMENT, "%s: a buffer is not CUDA's memory, or is too short for %zu elements", name, o.count);
    if (!o.count && o.call < SEND) {
        collective_runs_on(o.stream);
        return 0;
    }
    if (sticky_error) return nccl_fail(NCCL_CUDA_ERROR, "Cuda failure %d '%s'", sticky_error, cudaGetErrorString(sticky_error));
    struct shape shape = shapes[o.call];
    if (o.call >= SEND) TRY(connect_peer(communicator, o.peer));
    /* NCCL builds these from sends and receives. */
    if (o.call == ALL_TO_ALL || o.call == GATHER || o.call == SCATTER) {
        bool to_all = !(shape.to_root || shape.from_root) || o.peer == communicator->rank;
        for (int peer = 0; peer < communicator->ranks; peer++)
            if (to_all || peer == o.peer) TRY(connect_peer(communicator, peer));
    }
    if (capturing(o.stream)) capture_node(o.stream);
    else lag_queue(o.stream);
    return add_to_group(o);
}

#define ON struct communicator *communicator, cudaStream_t stream
#define SUBMIT(call, from, to, reduction, peer) return submit((struct operation){call, communicator, from, to, count, type, reduction, peer, stream})
int ncclAllReduce(const void *from, void *to, size_t count, int type, int reduction, ON) { SUBMIT(ALL_REDUCE, from, to, reduction, 0); }
int ncclReduce(const void *from, void *to, size_t count, int type, int reduction, int root, ON) { SUBMIT(REDUCE, from, to, reduction, root); }
int ncclReduceScatter(const void *from, void *to, size_t count, int type, int reduction, ON) { SUBMIT(REDUCE_SCATTER, from, to, reduction, 0); }
int ncclAllGather(const void *from, void *to, size_t count, int type, ON) { SUBMIT(ALL_GATHER, from, to, SUM, 0); }
int ncclGather(const void *from, void *to, size_t count, int type, int root, ON) { SUBMIT(GATHER, from, to, SUM, root); }
int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, ON) { SUBMIT(BROADCAST, from, to, SUM, root); }
int ncclBcast(void *buffer, size_t count, int type, int root, ON) { SUBMIT(BROADCAST, buffer, buffer, SUM, root); }
int ncclScatter(const void *from, void *to, size_t count, int type, int root, ON) { SUBMIT(SCATTER, from, to, SUM, root); }
int ncclAlltoAll(const void *from, void *to, size_t count, int type, ON) { SUBMIT(ALL_TO_ALL, from, to, SUM, 0); }
int ncclSend(const void *from, size_t count, int type, int peer, ON) { SUBMIT(SEND, from, NULL, SUM, peer); }
int ncclRecv(void *to, size_t count, int type, int peer, ON) { SUBMIT(RECEIVE, NULL, to, SUM, peer); }

int ncclRedOpCreatePreMulSum(int *out, void *scalar, int type, int on_host, struct communicator *communicator) {
    TRY(check_communicator(communicator));
    if (!out || !scalar || !size_of_type(type)) return nccl_fail(NCCL_INVALID_ARGUMENT, "ncclRedOpCreatePreMulSum was given a null pointer or no type");
    for (size_t i = 0; i < sizeof communicator->scales / sizeof(struct scale); i++) {
        if (communicator->scales[i].in_use) continue;
        communicator->scales[i] = on_host ? (struct scale){true, NULL, number_at(scalar, type)} : (struct scale){true, scalar};
        *out = FIRST_SCALED_SUM + i;
        return 0;
    }
    return refuse_nccl("ncclRedOpCreatePreMulSum, with 64 such reductions alive,");
}

int ncclRedOpDestroy(int reduction, struct communicator *communicator) {
    struct scale *scale = communicator ? scale_of(communicator, reduction) : NULL;
    if (!scale) return nccl_fail(NCCL_INVALID_ARGUMENT, "ncclRedOpDestroy: there is no reduction %d", reduction);
    scale->in_use = false;
    return 0;
}
