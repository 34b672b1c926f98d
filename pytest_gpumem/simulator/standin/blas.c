/* cuBLAS and cuBLASLt. torch allocates their workspaces itself, so handles are all they need.
 * The calls that compute, and those that only set an option, are generated (see symbols.py). */
#include "standin.h"

enum { NOT_INITIALIZED = 1, ALLOC_FAILED = 3, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };

struct handle { int math_mode, pointer_mode; cudaStream_t stream; };
struct heuristic { uint64_t algorithm[8]; size_t workspace; int status; float waves; int reserved[4]; };

/* Each cuBLAS function counts as one kernel, known by where it calls this from. */
int gpumem_blas_compute(void) { return launch_kernel(__builtin_return_address(0), UNKNOWN_STREAM) ? EXECUTION_FAILED : 0; }

static int create(struct handle **out) { return (*out = calloc(1, sizeof **out)) ? 0 : ALLOC_FAILED; }

static int destroy(struct handle *handle) {
    free(handle);
    return 0;
}

int cublasCreate_v2(struct handle **out) { return enter() ? NOT_INITIALIZED : create(out); }
int cublasLtCreate(struct handle **out) { return cublasCreate_v2(out); }
int cublasDestroy_v2(struct handle *handle) { return destroy(handle); }
int cublasLtDestroy(struct handle *handle) { return destroy(handle); }

#define DESCRIPTOR(name) \
    int cublasLt##name##Create(struct handle **out) { return create(out); } \
    int cublasLt##name##Destroy(struct handle *handle) { return destroy(handle); }
DESCRIPTOR(MatmulDesc)
DESCRIPTOR(MatmulPreference)
DESCRIPTOR(MatrixLayout)
DESCRIPTOR(MatrixTransformDesc)

#define OPTION(name, type, field) \
    int cublasSet##name(struct handle *handle, type value) { handle->field = value; return 0; } \
    int cublasGet##name(struct handle *handle, type *value) { *value = handle->field; return 0; }
OPTION(MathMode, int, math_mode)
OPTION(PointerMode_v2, int, pointer_mode)

int cublasGetStream_v2(struct handle *handle, cudaStream_t *stream) {
    *stream = handle->stream;
    return 0;
}

/* torch sets the stream before each call. */
int cublasSetStream_v2(struct handle *handle, cudaStream_t stream) {
    library_runs_on(handle->stream = stream);
    return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b, void *b_layout, void *beta, void *c,
    void *c_layout, void *d, void *d_layout, void *algorithm, void *workspace, size_t workspace_size, cudaStream_t stream) {
    library_runs_on(stream);
    return gpumem_blas_compute();
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
    void *preference, int wanted, struct heuristic *results, int *found) {
    *results = (struct heuristic){.waves = 1};
    *found = 1;
    return 0;
}

const char *cublasGetStatusString(int status) {
    return status == NOT_SUPPORTED ? refusal_or("not supported") : status ? "cuBLAS call failed" : "success";
}
