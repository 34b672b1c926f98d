/* Which captured work comes after which. Under graph_capture_record_stream_reuse, torch's allocator
 * walks these nodes to learn when a block that other streams have used is safe to use again.
 * A node is the list that holds only itself, and NULL is the empty list. */
#include "standin.h"

static struct nodes *new_list(struct nodes **all, size_t room) {
    struct nodes *list = calloc(1, sizeof *list + room * sizeof *list->items);
    if (!list) abort();
    lock();
    list->next = *all;
    *all = list;
    unlock();
    return list;
}

struct nodes *nodes_after(struct nodes **all, const struct nodes *parents) {
    struct nodes *node = new_list(all, 1);
    node->parents = parents;
    node->items[node->count++] = (cudaGraphNode_t)node;
    return node;
}

struct nodes *nodes_of_both(struct nodes **all, struct nodes *a, struct nodes *b) {
    if (!a || !b || a == b) return a ? a : b;
    struct nodes *both = new_list(all, a->count + b->count);
    memcpy(both->items, a->items, (both->count = a->count) * sizeof *a->items);
    for (size_t i = 0; i < b->count; i++) {
        bool is_new = true;
        for (size_t j = 0; j < a->count; j++) is_new &= a->items[j] != b->items[i];
        if (is_new) both->items[both->count++] = b->items[i];
    }
    return both;
}

void nodes_free(struct nodes *all) {
    for (struct nodes *next; all; all = next) {
        next = all->next;
        free(all);
    }
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *out,
#if CUDART_VERSION >= 13000
    cudaGraphEdgeData *edges,
#endif
    size_t *count) {
    if (!node || !count) return fail(cudaErrorInvalidValue);
    const struct nodes *parents = ((struct nodes *)node)->parents;
    size_t found = parents ? parents->count : 0;
    if (!out || found < *count) *count = found;
    if (out && *count) memcpy(out, parents->items, *count * sizeof *out);
#if CUDART_VERSION >= 13000
    if (out && edges) memset(edges, 0, *count * sizeof *edges);
#endif
    return 0;
}
