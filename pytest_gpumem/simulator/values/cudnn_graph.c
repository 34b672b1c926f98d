/* cuDNN's graph API, through which torch runs convolutions and attention.
 *
 * Tensor cores work on channels-last tensors, so a convolution that uses them first copies its
 * input, weight and output into that order, in a workspace that torch allocates. That is the model
 * of the engine that cuDNN recommends. Its fallback engine, which torch turns to when TF32 is off
 * or the workspace does not fit, takes none. Nor does any other operation.
 *
 * benchmarks/real_convolutions.py has the real figures behind each clause. */
#include "closed.h"
#include "standin.h"

#include <stdint.h>
#include <stdlib.h>

/* Numbers from cudnn_graph.h. */
enum { ALLOC_FAILED = 4003 };
enum { TYPE_INT64 = 3, TYPE_INT32 = 23 };
enum { FLOAT = 0, HALF = 2, BFLOAT16 = 9 };
enum { FALLBACK_MODE = 2, NOTE_TENSOR_CORE = 0 };
enum {
    HEURISTIC_MODE = 200, HEURISTIC_GRAPH = 201, HEURISTIC_RESULTS = 202,
    CONFIGURED_ENGINE = 300, CONFIGURED_WORKSPACE = 303,
    PLAN_CONFIGURATION = 401, PLAN_WORKSPACE = 402,
    FORWARD_WEIGHT = 703, FORWARD_INPUT = 704, FORWARD_OUTPUT = 705,
    INPUT_GRADIENT_WEIGHT = 709, INPUT_GRADIENT_INPUT = 710, INPUT_GRADIENT_OUTPUT = 711,
    WEIGHT_GRADIENT_WEIGHT = 715, WEIGHT_GRADIENT_INPUT = 716, WEIGHT_GRADIENT_OUTPUT = 717,
    GRAPH_OPERATIONS = 801, ENGINE_COUNT = 802,
    TENSOR_TYPE = 901, TENSOR_SIZES = 902, TENSOR_STRIDES = 903,
    ENGINE_NUMERICAL_NOTES = 1303,
};

struct tensor {
    int type, is_channels_last;
    int64_t elements, rows, channels; /* a weight has a row for each channel of the output */
};

/* One struct serves as every kind of descriptor. Each hands its workspace on to the next:
 * operation, graph, heuristic, configuration, plan. */
struct node {
    struct tensor tensor, input, weight, output;
    int is_fallback, is_backward, is_confirmed;
    int64_t workspace;
};

/* The size of an element, or 0 if this card's tensor cores do not take the type. */
static int tensor_core_element_size(int type) {
    if (type == HALF) return 2;
    if (machine.major < 8) return 0;
    return type == BFLOAT16 ? 2 : type == FLOAT ? 4 : 0;
}

/* Tensor cores read channels 16 bytes at a time, so a copy is padded to that. */
static int64_t size_of_copy(struct tensor tensor, int size, bool is_weight) {
    if (tensor.is_channels_last || !tensor.elements) return 0;
    int64_t rows = is_weight ? ROUND_UP(tensor.rows, 16 / size) : tensor.rows;
    return tensor.elements / tensor.rows / tensor.channels * rows * ROUND_UP(tensor.channels * size, 16);
}

static int64_t workspace_of(const struct node *operation) {
    int size = tensor_core_element_size(operation->weight.type);
    bool is_depthwise = operation->weight.channels == 1 && operation->input.channels > 1;
    if (!size || is_depthwise) return 0; /* the latter has no matrix product for tensor cores to do */
    /* Ampere's TF32 kernels write a forward pass's output in the order asked for. */
    bool copies_output = machine.major != 8 || operation->weight.type != FLOAT || operation->is_backward;
    return size_of_copy(operation->input, size, false) + size_of_copy(operation->weight, size, true)
        + (copies_output ? size_of_copy(operation->output, size, false) : 0);
}

/* Whether real figures bear the model out. A B200's are many times higher, by no rule. */
static bool is_confirmed(const struct node *operation) {
    if (operation->is_backward) return machine.major == 8 && operation->weight.type != FLOAT;
    return machine.major == 8 || machine.major == 12;
}

static void hand_on(const struct node *from, struct node *to) {
    to->workspace = from->is_fallback ? 0 : from->workspace;
    to->is_confirmed = to->workspace && from->is_confirmed;
}

int cudnnBackendCreateDescriptor(int kind, struct node **out) { return (*out = calloc(1, sizeof **out)) ? 0 : ALLOC_FAILED; }

int cudnnBackendDestroyDescriptor(struct node *node) {
    free(node);
    return 0;
}

SUCCEEDS(cudnnBackendFinalize)

int cudnnBackendSetAttribute(struct node *node, int name, int type, int64_t count, const void *values) {
    struct node *const *nodes = values;
    const int64_t *numbers = values;
    switch (name) {
    case TENSOR_TYPE: node->tensor.type = *(const int *)values; break;
    case TENSOR_STRIDES: node->tensor.is_channels_last = count > 1 && numbers[1] == 1; break;
    case TENSOR_SIZES:
        node->tensor.rows = numbers[0];
        node->tensor.channels = count > 1 ? numbers[1] : 1;
        node->tensor.elements = 1;
        for (int i = 0; i < count; i++) node->tensor.elements *= numbers[i];
        break;
    case FORWARD_INPUT: case INPUT_GRADIENT_INPUT: case WEIGHT_GRADIENT_INPUT: node->input = nodes[0]->tensor; break;
    case FORWARD_WEIGHT: case INPUT_GRADIENT_WEIGHT: case WEIGHT_GRADIENT_WEIGHT:
        node->weight = nodes[0]->tensor;
        node->is_backward = name != FORWARD_WEIGHT;
        break;
    case FORWARD_OUTPUT: case INPUT_GRADIENT_OUTPUT: case WEIGHT_GRADIENT_OUTPUT: node->output = nodes[0]->tensor; break;
    case GRAPH_OPERATIONS:
        for (int i = 0; i < count; i++) {
            node->workspace += workspace_of(nodes[i]);
            node->is_confirmed |= workspace_of(nodes[i]) && is_confirmed(nodes[i]);
        }
        break;
    case HEURISTIC_MODE: node->is_fallback = *(const int *)values == FALLBACK_MODE; break;
    case HEURISTIC_GRAPH: case PLAN_CONFIGURATION: hand_on(nodes[0], node); break;
    }
    return 0;
}

/* Each heuristic finds one engine, with no knobs. */
int cudnnBackendGetAttribute(struct node *node, int name, int type, int64_t room, int64_t *count, void *values) {
    int is_node = name == HEURISTIC_RESULTS || name == CONFIGURED_ENGINE;
    int is_note = name == ENGINE_NUMERICAL_NOTES && node->workspace;
    if (count) *count = type == TYPE_INT64 || is_node || is_note;
    if (!room || !values) return 0;
    if (is_node)
        hand_on(node, *(struct node **)values);
    else if (is_note)
        *(int *)values = NOTE_TENSOR_CORE;
    else if (name == PLAN_WORKSPACE || name == CONFIGURED_WORKSPACE)
        *(int64_t *)values = node->workspace;
    else if (type == TYPE_INT64)
        *(int64_t *)values = name == ENGINE_COUNT;
    else if (type == TYPE_INT32)
        *(int32_t *)values = 0;
    return 0;
}

int cudnnBackendExecute(void *handle, struct node *plan) {
    capture_node(UNKNOWN_STREAM);
    gpumem_values_launched();
    gpumem_values_report(plan->is_confirmed ? USED_MODELLED_WORKSPACE : USED_CUDNN);
    return 0;
}
