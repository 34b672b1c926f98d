/* NVIDIA's other libraries carry a private copy of the runtime, which only a real driver satisfies.
 * Each is stopped at the call that would start it, with its own "not supported" status.
 * cuDNN, cuFFT and dense cuSOLVER do start: their stand-ins are in values/. */
#include "standin.h"
#include <dlfcn.h>

#define REFUSE(call, status) int call(void) { return refuse(#call, status); }

enum {
    CUDNN_NOT_SUPPORTED = 3000, CUSOLVER_NOT_SUPPORTED = 9,
    CUSPARSE_NOT_SUPPORTED = 10, CURAND_INITIALIZATION_FAILED = 203, NVJPEG_NOT_SUPPORTED = 9,
    CUFILE_NOT_SUPPORTED = 5007, NVSHMEM_NOT_SUPPORTED = 3,
};

/* The older convolutions of TORCH_CUDNN_V8_API_DISABLED=1, and quantized pooling. */
REFUSE(cudnnCreatePoolingDescriptor, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnFindConvolutionBackwardDataAlgorithmEx, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnFindConvolutionBackwardFilterAlgorithmEx, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnFindConvolutionForwardAlgorithmEx, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnGetConvolutionBackwardDataAlgorithm_v7, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnGetConvolutionBackwardDataWorkspaceSize, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnGetConvolutionBackwardFilterAlgorithm_v7, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnGetConvolutionBackwardFilterWorkspaceSize, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnGetConvolutionForwardAlgorithm_v7, CUDNN_NOT_SUPPORTED)
REFUSE(cudnnGetConvolutionForwardWorkspaceSize, CUDNN_NOT_SUPPORTED)

REFUSE(cusolverSpCreate, CUSOLVER_NOT_SUPPORTED)
REFUSE(cusparseLtInit, CUSPARSE_NOT_SUPPORTED)
REFUSE(curandCreateGenerator, CURAND_INITIALIZATION_FAILED)
REFUSE(nvjpegCreateEx, NVJPEG_NOT_SUPPORTED)
REFUSE(nvjpegCreateSimple, NVJPEG_NOT_SUPPORTED)
REFUSE(cuFileDriverOpen, CUFILE_NOT_SUPPORTED)
REFUSE(cuFileBufRegister, CUFILE_NOT_SUPPORTED)
REFUSE(cuFileBufDeregister, CUFILE_NOT_SUPPORTED)
REFUSE(cuFileHandleRegister, CUFILE_NOT_SUPPORTED)
REFUSE(nvshmemx_get_uniqueid, NVSHMEM_NOT_SUPPORTED)
REFUSE(nvshmemx_hostlib_init_attr, NVSHMEM_NOT_SUPPORTED)

/* Where any other private copy of the runtime ends up: it asks for the driver's unpublished half. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    Dl_info caller;
    *table = NULL;
    /* NVRTC asks too, whenever torch compiles an operator, and does as well without. */
    if (dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libnvrtc"))
        return CUDA_ERROR_NOT_SUPPORTED;
    return refuse("A library with its own copy of the CUDA runtime (cuGetExportTable)", CUDA_ERROR_NOT_SUPPORTED);
}

const char *cudnnGetErrorString(int status) {
    return status == CUDNN_NOT_SUPPORTED ? refusal_or("not supported") : "cuDNN call failed";
}
