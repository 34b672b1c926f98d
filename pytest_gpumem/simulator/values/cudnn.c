/* cuDNN, apart from its graph API. Torch's own code picks the layouts and allocates its copies and
 * outputs, every workspace has size 0, and each call that would compute reports itself to dry_run.c. */
#include "closed.h"
#include "standin.h"

#include <stdint.h>
#include <stdlib.h>

#define COMPUTES(name) REPORTS(name, USED_CUDNN)

enum { ALLOC_FAILED = 4003 };
enum { DOUBLE = 1, HALF = 2, BFLOAT16 = 9 };
enum { LSTM = 2, GRU = 3 };

/* One struct serves as every kind of descriptor. */
struct descriptor {
    void *stream;
    int type, rank, sizes[8];
    int cell, directions, inputs, hidden, outputs, layers;
};

static int create(struct descriptor **out) { return (*out = calloc(1, sizeof **out)) ? 0 : ALLOC_FAILED; }

static int destroy(struct descriptor *descriptor) {
    free(descriptor);
    return 0;
}

#define DESCRIPTOR(kind) \
    int cudnnCreate##kind(struct descriptor **out) { return create(out); } \
    int cudnnDestroy##kind(struct descriptor *descriptor) { return destroy(descriptor); }
DESCRIPTOR()
DESCRIPTOR(ActivationDescriptor)
DESCRIPTOR(ConvolutionDescriptor)
DESCRIPTOR(CTCLossDescriptor)
DESCRIPTOR(DropoutDescriptor)
DESCRIPTOR(FilterDescriptor)
DESCRIPTOR(RNNDataDescriptor)
DESCRIPTOR(RNNDescriptor)
DESCRIPTOR(SpatialTransformerDescriptor)
DESCRIPTOR(TensorDescriptor)

SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnSetActivationDescriptor)
SUCCEEDS(cudnnSetConvolutionGroupCount)
SUCCEEDS(cudnnSetConvolutionMathType)
SUCCEEDS(cudnnSetConvolutionNdDescriptor)
SUCCEEDS(cudnnSetCTCLossDescriptorEx)
SUCCEEDS(cudnnSetCTCLossDescriptor_v9)
SUCCEEDS(cudnnSetDropoutDescriptor)
SUCCEEDS(cudnnSetFilterNdDescriptor)
SUCCEEDS(cudnnSetRNNDataDescriptor)
SUCCEEDS(cudnnSetSpatialTransformerNdDescriptor)
SUCCEEDS(cudnnSetTensorNdDescriptor)

int cudnnSetStream(struct descriptor *handle, void *stream) {
    library_runs_on(handle->stream = stream);
    return 0;
}

int cudnnGetStream(struct descriptor *handle, void **stream) {
    *stream = handle->stream;
    return 0;
}

COMPUTES(cudnnBatchNormalizationBackwardEx)
COMPUTES(cudnnBatchNormalizationForwardTrainingEx)
COMPUTES(cudnnCTCLoss)
COMPUTES(cudnnCTCLoss_v8)
COMPUTES(cudnnRNNBackwardData_v8)
COMPUTES(cudnnRNNBackwardWeights_v8)
COMPUTES(cudnnRNNForward)

/* These take no workspace, so there is nothing to report. */
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnSpatialTfGridGeneratorBackward)
LAUNCHES(cudnnSpatialTfGridGeneratorForward)
LAUNCHES(cudnnSpatialTfSamplerBackward)
LAUNCHES(cudnnSpatialTfSamplerForward)

NO_WORKSPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize, 10, size_t)
NO_WORKSPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, 8, size_t)
NO_WORKSPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, 5, size_t)
NO_WORKSPACE(cudnnGetCTCLossWorkspaceSize, 8, size_t)
NO_WORKSPACE(cudnnGetCTCLossWorkspaceSize_v8, 5, size_t)

/* Recurrent layers. Torch asks where each matrix lies in one flat buffer of weights. */

int cudnnSetRNNDescriptor_v8(struct descriptor *rnn, int algorithm, int cell, int bias_mode, int bidirectional,
    int input_mode, int type, int precision, int math, int inputs, int hidden, int projected, int layers) {
    *rnn = (struct descriptor){.type = type, .cell = cell, .directions = 1 + bidirectional, .inputs = inputs,
        .hidden = hidden, .outputs = projected ? projected : hidden, .layers = layers};
    return 0;
}

static int gates(const struct descriptor *rnn) { return rnn->cell == LSTM ? 4 : rnn->cell == GRU ? 3 : 1; }

static size_t element_size(int type) { return type == DOUBLE ? 8 : type == HALF || type == BFLOAT16 ? 2 : 4; }

/* A layer has a matrix for each gate's input, one for each gate's state, and perhaps a projection. */
static int matrices(const struct descriptor *rnn) { return 2 * gates(rnn) + (rnn->outputs != rnn->hidden); }

static size_t matrix_elements(const struct descriptor *rnn, int layer, int matrix) {
    if (matrix >= gates(rnn)) return (size_t)rnn->hidden * rnn->outputs;
    return (size_t)rnn->hidden * (layer < rnn->directions ? rnn->inputs : rnn->directions * rnn->outputs);
}

static size_t matrix_offset(const struct descriptor *rnn, int layer, int matrix) {
    size_t offset = 0;
    for (int before = 0; before < layer * matrices(rnn) + matrix; before++)
        offset += matrix_elements(rnn, before / matrices(rnn), before % matrices(rnn));
    return offset * element_size(rnn->type);
}

/* The biases follow all the matrices. */
static size_t bias_offset(const struct descriptor *rnn, int layer, int bias) {
    size_t before = (size_t)(layer * 2 * gates(rnn) + bias) * rnn->hidden;
    return matrix_offset(rnn, rnn->layers * rnn->directions, 0) + before * element_size(rnn->type);
}

int cudnnGetRNNWeightSpaceSize(void *handle, struct descriptor *rnn, size_t *size) {
    *size = bias_offset(rnn, rnn->layers * rnn->directions, 0);
    return 0;
}

static void describe(struct descriptor *tensor, int type, int rows, int columns) {
    if (tensor) *tensor = (struct descriptor){.type = type, .rank = 3, .sizes = {1, rows, columns}};
}

int cudnnGetRNNWeightParams(void *handle, struct descriptor *rnn, int layer, size_t size, char *weights, int index,
    struct descriptor *matrix, void **matrix_address, struct descriptor *bias, void **bias_address) {
    int rows = index < 2 * gates(rnn) ? rnn->hidden : rnn->outputs;
    describe(matrix, rnn->type, rows, matrix_elements(rnn, layer, index) / rows);
    describe(bias, rnn->type, rows, 1);
    if (matrix_address) *matrix_address = weights + matrix_offset(rnn, layer, index);
    if (bias_address) *bias_address = weights + bias_offset(rnn, layer, index);
    return 0;
}

int cudnnGetTensorNdDescriptor(struct descriptor *tensor, int room, int *type, int *rank, int *sizes, int *strides) {
    *type = tensor->type;
    *rank = tensor->rank;
    for (int dimension = tensor->rank - 1, stride = 1; dimension >= 0; stride *= tensor->sizes[dimension--]) {
        if (dimension >= room) continue;
        sizes[dimension] = tensor->sizes[dimension];
        strides[dimension] = stride;
    }
    return 0;
}

/* The reserve holds only the seed of the dropout between layers, for the backward pass. */
int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int training, void *input, size_t *workspace, size_t *reserve) {
    *workspace = 0;
    if (reserve) *reserve = training ? sizeof(int64_t) : 0;
    return 0;
}

int cudnnDropoutGetStatesSize(void *handle, size_t *size) {
    *size = sizeof(int64_t); /* the next seed */
    return 0;
}
