// A stub of libcuda.so.1. It runs no kernel, records each launch, and rejects the arguments that cuda.h calls invalid.
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "cuda.h"

enum { MAX_PARAMETER_COUNT = 256, MAX_KERNEL_COUNT = 1 << 14 };

// The index of a kernel in `kernels` is both its module handle and its function handle.
static struct {
    int is_loaded, parameter_count, parameter_sizes[MAX_PARAMETER_COUNT];
} kernels[MAX_KERNEL_COUNT];
static atomic_long kernel_count, launch_count;
static int arch, num_sms, shared_bytes;
static _Thread_local char last_launch[8192];
static _Thread_local int last_length, last_kernel;

// Called by __init__.py.

void stub_set_gpu(int new_arch, int new_num_sms, int new_shared_bytes) {
    arch = new_arch, num_sms = new_num_sms, shared_bytes = new_shared_bytes;
}

void stub_set_parameters(long kernel, int count, const int *sizes) {
    memcpy(kernels[kernel].parameter_sizes, sizes, count * sizeof(int));
    kernels[kernel].parameter_count = count;
}

long stub_get_launch_count(void) { return launch_count; }

// Copy the last launch of this thread to `buffer`. Return its kernel index, or 0 if it has been popped already.
int stub_pop_last_launch(char *buffer) {
    int kernel = last_kernel;
    memcpy(buffer, last_launch, last_length);
    last_kernel = 0;
    return kernel;
}

// Called by Triton. The assembler name avoids a conflict with the declaration in cuda.h.

#define DEFINE_NO_OP(name) \
    CUresult stub_##name(void) __asm__(#name); \
    CUresult stub_##name(void) { return CUDA_SUCCESS; }

DEFINE_NO_OP(cuInit)
DEFINE_NO_OP(cuCtxGetDevice)
DEFINE_NO_OP(cuCtxGetLimit)
DEFINE_NO_OP(cuCtxSetCurrent)
DEFINE_NO_OP(cuCtxSetLimit)
DEFINE_NO_OP(cuDevicePrimaryCtxRetain)
DEFINE_NO_OP(cuFuncSetAttribute)
DEFINE_NO_OP(cuFuncSetCacheConfig)
DEFINE_NO_OP(cuOccupancyMaxActiveClusters)
DEFINE_NO_OP(cuStreamIsCapturing)
DEFINE_NO_OP(cuTensorMapEncodeIm2col)

#define RETURN_VALUE(result, value) return *(result) = (value), CUDA_SUCCESS

CUresult cuCtxGetCurrent(CUcontext *context) { RETURN_VALUE(context, (CUcontext)1); }
CUresult cuDeviceGet(CUdevice *device, int index) { RETURN_VALUE(device, index); }
CUresult cuDeviceGetCount(int *count) { RETURN_VALUE(count, 1); }
CUresult cuDriverGetVersion(int *version) { RETURN_VALUE(version, CUDA_VERSION); }

CUresult cuGetErrorString(CUresult error, const char **text) {
    RETURN_VALUE(text, error == CUDA_ERROR_INVALID_HANDLE ? "the kernel was unloaded" : "invalid value");
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: RETURN_VALUE(value, arch / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: RETURN_VALUE(value, arch % 10);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: RETURN_VALUE(value, 65536);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: RETURN_VALUE(value, shared_bytes);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: RETURN_VALUE(value, num_sms);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: RETURN_VALUE(value, 32);
    default: RETURN_VALUE(value, 0);
    }
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    RETURN_VALUE(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

// Accept every address as a device pointer.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    RETURN_VALUE((CUdeviceptr *)value, address);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    long kernel = ++kernel_count;
    if (kernel >= MAX_KERNEL_COUNT) return CUDA_ERROR_OUT_OF_MEMORY;
    kernels[kernel].is_loaded = 1;
    RETURN_VALUE(module, (CUmodule)kernel);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    RETURN_VALUE(function, (CUfunction)module);
}

CUresult cuModuleUnload(CUmodule module) { RETURN_VALUE(&kernels[(long)module].is_loaded, 0); }

// Encode the descriptor as the list of its arguments. Only rank 2 is supported.
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *shape,
    const cuuint64_t *strides, const cuuint32_t *block, const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
) {
    static const int item_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};  // indexed by CUtensorMapDataType
    uint64_t row_bytes = strides[0], block_row_bytes = block[0] * item_bytes[type];
    int is_valid = rank == 2 && (uintptr_t)address % 16 == 0;
    is_valid &= row_bytes % 16 == 0 && row_bytes < 1ul << 40 && row_bytes >= shape[0] * item_bytes[type];
    is_valid &= block_row_bytes % 16 == 0 && (!swizzle || block_row_bytes <= 16u << swizzle);
    for (int axis = 0; is_valid && axis < 2; axis++)
        is_valid = 0 < shape[axis] && shape[axis] <= 1ul << 32 && 0 < block[axis] && block[axis] <= 256;
    if (!is_valid) return CUDA_ERROR_INVALID_VALUE;

    // Triton sets a bit of the second word, to work around old drivers.
    uint64_t words[16] = {(uintptr_t)address, 0, type, shape[0], shape[1], row_bytes, block[0], block[1], swizzle, fill};
    memcpy(map, words, sizeof words);
    return CUDA_SUCCESS;
}

static void append_to_last_launch(const void *bytes, int length) {
    memcpy(last_launch + last_length, bytes, length);
    last_length += length;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    long kernel = (long)function;
    if (!kernels[kernel].is_loaded) return CUDA_ERROR_INVALID_HANDLE;
    if (config->gridDimY > 65535 || config->gridDimZ > 65535 || config->blockDimX > 1024) return CUDA_ERROR_INVALID_VALUE;
    if (config->sharedMemBytes > shared_bytes) return CUDA_ERROR_INVALID_VALUE;

    uint64_t header[] = {
        config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
        config->sharedMemBytes, (uintptr_t)config->hStream, config->numAttrs,
    };
    last_kernel = kernel, last_length = 0;
    append_to_last_launch(header, sizeof header);
    for (int index = 0; index < kernels[kernel].parameter_count; index++)
        append_to_last_launch(parameters[index], kernels[kernel].parameter_sizes[index]);
    launch_count++;
    return CUDA_SUCCESS;
}
