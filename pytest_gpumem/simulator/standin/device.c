/* What a device says about itself. Operators size their launches and scratch space from this. */
#include "standin.h"

static struct cudaDeviceProp properties_of(int device) {
    int reserved_shared = machine.major >= 8 ? 1024 : 0;
    struct cudaDeviceProp p = {
        .totalGlobalMem = machine.memory, .major = machine.major, .minor = machine.minor,
        .multiProcessorCount = machine.multiprocessors, .l2CacheSize = machine.l2_cache,
        .maxThreadsPerMultiProcessor = machine.threads_per_multiprocessor,
        .maxBlocksPerMultiProcessor = machine.blocks_per_multiprocessor,
        .sharedMemPerMultiprocessor = machine.shared_per_multiprocessor,
        .sharedMemPerBlockOptin = machine.shared_per_multiprocessor - reserved_shared,
        .reservedSharedMemPerBlock = reserved_shared, .sharedMemPerBlock = 48 << 10,
        .regsPerBlock = 64 << 10, .regsPerMultiprocessor = 64 << 10, .totalConstMem = 64 << 10,
        .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535}, .memPitch = INT32_MAX, .textureAlignment = 512,
        .pciBusID = card_bus(card_of(device)), .asyncEngineCount = 2, .memoryBusWidth = 5120,
        .unifiedAddressing = 1, .managedMemory = 1, .concurrentManagedAccess = 1,
        .canMapHostMemory = 1, .hostRegisterSupported = 1, .canUseHostPointerForRegisteredMem = 1,
        .concurrentKernels = 1, .cooperativeLaunch = 1, .streamPrioritiesSupported = 1,
        .memoryPoolsSupported = 1, .clusterLaunch = machine.major >= 9,
    };
    strcpy(p.name, machine.name);
    card_uuid(card_of(device), (unsigned char *)p.uuid.bytes);
    return p;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    TRY(check_device(device));
    *out = properties_of(device);
    return 0;
}

/* The runtime's attributes have the driver's numbers. */
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
    TRY(check_device(device));
    struct cudaDeviceProp p = properties_of(device);
    switch (attribute) {
#define IS(name, value) case CU_DEVICE_ATTRIBUTE_##name: *out = value; return 0
    IS(COMPUTE_CAPABILITY_MAJOR, p.major);
    IS(COMPUTE_CAPABILITY_MINOR, p.minor);
    IS(MULTIPROCESSOR_COUNT, p.multiProcessorCount);
    IS(L2_CACHE_SIZE, p.l2CacheSize);
    IS(WARP_SIZE, p.warpSize);
    IS(MAX_THREADS_PER_BLOCK, p.maxThreadsPerBlock);
    IS(MAX_THREADS_PER_MULTIPROCESSOR, p.maxThreadsPerMultiProcessor);
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR, p.maxBlocksPerMultiProcessor);
    IS(MAX_BLOCK_DIM_X, p.maxThreadsDim[0]);
    IS(MAX_BLOCK_DIM_Y, p.maxThreadsDim[1]);
    IS(MAX_BLOCK_DIM_Z, p.maxThreadsDim[2]);
    IS(MAX_GRID_DIM_X, p.maxGridSize[0]);
    IS(MAX_GRID_DIM_Y, p.maxGridSize[1]);
    IS(MAX_GRID_DIM_Z, p.maxGridSize[2]);
    IS(MAX_SHARED_MEMORY_PER_BLOCK, p.sharedMemPerBlock);
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, p.sharedMemPerBlockOptin);
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, p.sharedMemPerMultiprocessor);
    IS(RESERVED_SHARED_MEMORY_PER_BLOCK, p.reservedSharedMemPerBlock);
    IS(MAX_REGISTERS_PER_BLOCK, p.regsPerBlock);
    IS(MAX_REGISTERS_PER_MULTIPROCESSOR, p.regsPerMultiprocessor);
    IS(TOTAL_CONSTANT_MEMORY, p.totalConstMem);
    IS(MAX_PITCH, p.memPitch);
    IS(TEXTURE_ALIGNMENT, p.textureAlignment);
    IS(PCI_BUS_ID, p.pciBusID);
    IS(PCI_DEVICE_ID, p.pciDeviceID);
    IS(PCI_DOMAIN_ID, p.pciDomainID);
    IS(ASYNC_ENGINE_COUNT, p.asyncEngineCount);
    IS(INTEGRATED, p.integrated);
    IS(UNIFIED_ADDRESSING, p.unifiedAddressing);
    IS(MANAGED_MEMORY, p.managedMemory);
    IS(CONCURRENT_MANAGED_ACCESS, p.concurrentManagedAccess);
    IS(PAGEABLE_MEMORY_ACCESS, p.pageableMemoryAccess);
    IS(CAN_MAP_HOST_MEMORY, p.canMapHostMemory);
    IS(HOST_REGISTER_SUPPORTED, p.hostRegisterSupported);
    IS(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, p.canUseHostPointerForRegisteredMem);
    IS(CONCURRENT_KERNELS, p.concurrentKernels);
    IS(COOPERATIVE_LAUNCH, p.cooperativeLaunch);
    IS(CLUSTER_LAUNCH, p.clusterLaunch);
    IS(STREAM_PRIORITIES_SUPPORTED, p.streamPrioritiesSupported);
    IS(MEMORY_POOLS_SUPPORTED, p.memoryPoolsSupported);
    IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1);
    IS(COMPUTE_MODE, CU_COMPUTEMODE_DEFAULT);
    /* Nothing is shared with other processes or machines. */
    IS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 0);
    IS(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0);
    IS(MULTICAST_SUPPORTED, 0);
#if CUDA_VERSION >= 12040
    IS(HANDLE_TYPE_FABRIC_SUPPORTED, 0);
#endif
    /* Speed is not simulated: every card gives these nominal figures. */
    IS(CLOCK_RATE, 1400000);
    IS(MEMORY_CLOCK_RATE, 1200000);
    IS(GLOBAL_MEMORY_BUS_WIDTH, p.memoryBusWidth);
    default: break;
    }
    char call[64];
    snprintf(call, sizeof call, "cudaDeviceGetAttribute with attribute %d", attribute);
    return refuse_runtime(call);
}

cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr attribute, int device) {
    return (int)cuDeviceGetAttribute(out, (int)attribute, device);
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    TRY(check_device(device));
    snprintf(name, length, "%s", machine.name);
    return 0;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    TRY(check_device(device));
    card_uuid(card_of(device), (unsigned char *)uuid->bytes);
    return 0;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    *bytes = machine.memory;
    return check_device(device);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    TRY(check_device(device));
    snprintf(text, length, "0000:%02X:00.0", card_bus(card_of(device)));
    return 0;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    TRY(check_device(device));
    TRY(check_device(peer));
    *can = machine.peer_access && device != peer;
    return 0;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    if (!machine.peer_access) return fail(cudaErrorPeerAccessUnsupported);
    TRY(enter());
    return open_context(peer);
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return 0;
}

/* An old driver is of the previous major release, since minor releases are compatible. */
cudaError_t cudaDriverGetVersion(int *version) {
    *version = machine.old_driver ? CUDART_VERSION / 1000 * 1000 - 1000 : CUDART_VERSION;
    return 0;
}

CUresult cuDriverGetVersion(int *version) { return (int)cudaDriverGetVersion(version); }

/* Generated: the driver function that a program compiled against cuda.h means by each name. */
extern const struct entry_point { const char *name; void *function; } gpumem_entry_points[];

CUresult cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *found) {
    const struct entry_point *entry = gpumem_entry_points;
    while (entry->name && strcmp(entry->name, name)) entry++;
    *out = entry->function;
    if (found) *found = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
    return (int)cuGetProcAddress(name, out, CUDA_VERSION, flags, (CUdriverProcAddressQueryResult *)found);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
    unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
    return (int)cuGetProcAddress(name, out, version, flags, (CUdriverProcAddressQueryResult *)found);
}
