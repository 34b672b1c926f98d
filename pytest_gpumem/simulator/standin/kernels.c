/* Kernels: registered, loaded, described and counted, but never run. */
#include "standin.h"

static _Atomic uint64_t total_launches;
static void *token[1]; /* stands for every module and library */
static __thread cudaStream_t configured_stream;

uint64_t launches(void) { return total_launches; }

int launch_kernel(const void *kernel, cudaStream_t stream) {
    TRY(enter());
    TRY(load_kernel(kernel));
    values_before_work();
    if (stream == UNKNOWN_STREAM || !capturing(stream)) lag_queue(stream);
    capture_node(stream);
    total_launches++;
    gpumem_values_launched();
    return 0;
}

int launch(void) { return launch_kernel(NULL, UNKNOWN_STREAM); }

static int hand_out(void *handle) {
    *(void **)handle = token;
    return 0;
}

/* What nvcc's generated code calls, at load time and for <<<...>>>. */
void **__cudaRegisterFatBinary(void *image) { return token; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
void __cudaRegisterManagedVar(void) {}
void __cudaRegisterHostVar(void) {}
char __cudaInitModule(void) { return 1; }
int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) { return launch_kernel(kernel, stream); }
int __cudaLaunchKernel_ptsz(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) { return launch_kernel(kernel, stream); }

int __cudaGetKernel(const void **kernel, const void *host_function) {
    *kernel = host_function;
    return 0;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configured_stream = stream;
    return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *grid = *block = (dim3){1, 1, 1};
    *shared = 0;
    *stream = configured_stream;
    return 0;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) { return launch_kernel(kernel, stream); }
cudaError_t cudaLaunchCooperativeKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) { return launch_kernel(kernel, stream); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *configuration, const void *kernel, void **arguments) { return launch_kernel(kernel, configuration->stream); }
CUresult cuLaunchKernelEx(const CUlaunchConfig *configuration, CUfunction kernel, void **arguments, void **extra) { return launch_kernel(kernel, configuration->hStream); }

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra) { return launch_kernel(kernel, stream); }

CUresult cuLaunchCooperativeKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments) { return launch_kernel(kernel, stream); }

CUresult cuModuleLoad(CUmodule *module, const char *path) { return hand_out(module); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return hand_out(module); }
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) { return hand_out(module); }
/* Each kernel has an address of its own, by which its first launch is known. */
static int new_kernel(void *handle) { return (*(void **)handle = malloc(1)) ? 0 : CUDA_ERROR_OUT_OF_MEMORY; }
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) { return new_kernel(kernel); }
CUresult cuModuleUnload(CUmodule module) { return 0; }

/* A library is a module that belongs to no one context. DeepGEMM and the CuTe DSL load these. */
CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit, void **jit_values, unsigned jit_count,
                           CUlibraryOption *options, void **values, unsigned count) { return hand_out(library); }
CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit, void **jit_values, unsigned jit_count,
                               CUlibraryOption *options, void **values, unsigned count) { return hand_out(library); }
CUresult cuLibraryUnload(CUlibrary library) { return 0; }
CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) { return hand_out(module); }
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) { return new_kernel(kernel); }
/* The image is never read, so every library seems to hold one kernel. */
CUresult cuLibraryGetKernelCount(unsigned *count, CUlibrary library) { *count = 1; return 0; }
CUresult cuLibraryEnumerateKernels(CUkernel *kernels, unsigned count, CUlibrary library) { return count ? new_kernel(kernels) : 0; }
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) { *function = (CUfunction)kernel; return 0; }
CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) { return 0; }
CUresult cuKernelGetAttribute(int *out, CUfunction_attribute attribute, CUkernel kernel, CUdevice device) {
    return cuFuncGetAttribute(out, attribute, (CUfunction)kernel);
}

/* The runtime's names for the same, from CUDA 12.8. */
#if CUDART_VERSION >= 12080
cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *image, enum cudaJitOption *jit, void **jit_values, unsigned jit_count,
                                enum cudaLibraryOption *options, void **values, unsigned count) { return hand_out(library); }
cudaError_t cudaLibraryUnload(cudaLibrary_t library) { return 0; }
cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name) { return new_kernel(kernel); }
cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t kernel, enum cudaFuncAttribute attribute, int value, int device) { return 0; }
#endif

/* Only kernels read these. */
cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) { return 0; }
cudaError_t cudaFuncSetCacheConfig(const void *kernel, enum cudaFuncCache preference) { return 0; }
CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction kernel, CUfunc_cache preference) { return 0; }
cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset, enum cudaMemcpyKind kind) { return enter(); }

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
    const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *element_strides,
    CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) { return 0; }

/* A __device__ variable has a host twin of the same size, which serves as its storage. */
cudaError_t cudaGetSymbolAddress(void **address, const void *symbol) {
    *address = (void *)symbol;
    return enter();
}

/* A kernel's real use of registers is not known, so it is taken not to limit occupancy. */
#define REGISTERS 32

/* The architecture that the running kernels were compiled for, such as 86 on a card that is 8.9. */
static int compiled_for;
void gpumem_set_architecture(int architecture) { compiled_for = architecture; }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *kernel) {
    int architecture = compiled_for ? compiled_for : 10 * machine.major + machine.minor;
    *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = REGISTERS,
        .ptxVersion = architecture, .binaryVersion = architecture, .maxDynamicSharedSizeBytes = 48 << 10};
    return enter();
}

CUresult cuFuncGetAttribute(int *out, CUfunction_attribute attribute, CUfunction kernel) {
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *out = 1024; return 0;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *out = REGISTERS; return 0;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *out = 0; return 0;
    default: return refuse("cuFuncGetAttribute with this attribute", CUDA_ERROR_NOT_SUPPORTED);
    }
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads, size_t shared) {
    if (threads <= 0) return fail(cudaErrorInvalidValue);
    *blocks = machine.threads_per_multiprocessor / ROUND_UP(threads, 32);
    if (*blocks > machine.blocks_per_multiprocessor) *blocks = machine.blocks_per_multiprocessor;
    if (*blocks * shared > (size_t)machine.shared_per_multiprocessor) *blocks = machine.shared_per_multiprocessor / shared;
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads, size_t shared, unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int threads, size_t shared) {
    return (int)cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

int cudaProfilerStart(void) { return 0; }
int cudaProfilerStop(void) { return 0; }
