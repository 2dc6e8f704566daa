// A stub CUDA driver and runtime with one GPU of 16 GiB, which executes no kernels.
// It appends the size of each allocation to the file $GPU_LOG, and 0 when a process opens the GPU.
#include <cstdio>
#include <cstdlib>
#include <cstring>

static const size_t DEVICE_MEMORY_BYTES = 16ul << 30;
static const int CUDA_VERSION = 12090;
static const int CUDA_ERROR_NO_DEVICE = 100;
static const int ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75;
static const int COMPUTE_CAPABILITY_MAJOR = 8;
static const int ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76;
static const int COMPUTE_CAPABILITY_MINOR = 0;

static void *current_context;

static bool is_device_hidden() {
    const char *visible_devices = getenv("CUDA_VISIBLE_DEVICES");
    return visible_devices && *visible_devices != '0';
}

static int log_allocation(size_t byte_count) {
    FILE *log_file = fopen(getenv("GPU_LOG"), "a");
    fprintf(log_file, "%zu\n", byte_count);
    return fclose(log_file);
}

#define DEFINE_GETTER(name, type, value) int name(type *result) { *result = value; return 0; }
#define DEFINE_HANDLE_FACTORY(name) DEFINE_GETTER(name, void *, malloc(1))
#define DEFINE_NO_OP(name) int name() { return 0; }

extern "C" {
int cuInit() { return is_device_hidden() ? CUDA_ERROR_NO_DEVICE : 0; }
int cuCtxSetCurrent(void *context) { current_context = context; return 0; }
int cuCtxGetStreamPriorityRange(int *lowest, int *highest) { *lowest = *highest = 0; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Stub"); return 0; }
int cuDeviceGetPCIBusId(char *id) { strcpy(id, "0000:00:00.0"); return 0; }
int cuDevicePrimaryCtxGetState(int, unsigned *flags, int *is_active) { *flags = *is_active = 0; return 0; }
int cuDevicePrimaryCtxRetain(void **context) { *context = &current_context; return log_allocation(0); }
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) { *free_bytes = *total_bytes = DEVICE_MEMORY_BYTES; return 0; }
int cuMemAlloc_v2(size_t *address, size_t byte_count) { *address = 1ul << 44; return log_allocation(byte_count); }
int cuMemHostAlloc(void **address, size_t byte_count) { *address = aligned_alloc(4096, byte_count); return 0; }

int cuDeviceGetAttribute(int *result, int attribute) {
    switch (attribute) {
        case ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *result = COMPUTE_CAPABILITY_MAJOR; break;
        case ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *result = COMPUTE_CAPABILITY_MINOR; break;
        default: *result = 64;
    }
    return 0;
}

int cuDeviceComputeCapability(int *major, int *minor) {
    *major = COMPUTE_CAPABILITY_MAJOR;
    *minor = COMPUTE_CAPABILITY_MINOR;
    return 0;
}

DEFINE_GETTER(cuDeviceGetCount, int, 1)
DEFINE_GETTER(cuDeviceGet, int, 0)
DEFINE_GETTER(cuDriverGetVersion, int, CUDA_VERSION)
DEFINE_GETTER(cudaRuntimeGetVersion, int, CUDA_VERSION)
DEFINE_GETTER(cuDeviceTotalMem_v2, size_t, DEVICE_MEMORY_BYTES)
DEFINE_GETTER(cuCtxGetCurrent, void *, current_context)
DEFINE_GETTER(cudaGetDevice, int, 0)
DEFINE_GETTER(cuCtxGetDevice, int, 0)
DEFINE_GETTER(cudaGetDeviceCount, int, 1)

DEFINE_HANDLE_FACTORY(cuStreamCreate)
DEFINE_HANDLE_FACTORY(cuStreamCreateWithPriority)
DEFINE_HANDLE_FACTORY(cuEventCreate)

DEFINE_NO_OP(cuDevicePrimaryCtxSetFlags)
DEFINE_NO_OP(cuDevicePrimaryCtxSetFlags_v2)
DEFINE_NO_OP(cudaSetDevice)
DEFINE_NO_OP(cudaFree)
DEFINE_NO_OP(cuCtxSynchronize)
DEFINE_NO_OP(cuStreamSynchronize)
DEFINE_NO_OP(cuStreamQuery)
DEFINE_NO_OP(cuStreamDestroy_v2)
DEFINE_NO_OP(cuEventRecord)
DEFINE_NO_OP(cuEventQuery)
DEFINE_NO_OP(cuEventDestroy_v2)
DEFINE_NO_OP(cuStreamWaitEvent)
DEFINE_NO_OP(cuMemsetD32_v2)
DEFINE_NO_OP(cuMemsetD32Async)
DEFINE_NO_OP(cuMemsetD8Async)
DEFINE_NO_OP(cuMemcpyHtoDAsync_v2)
DEFINE_NO_OP(cuMemFree_v2)
DEFINE_NO_OP(cuMemFreeHost)
DEFINE_NO_OP(nvmlInit_v2)
DEFINE_NO_OP(cudaGetDeviceProperties_v2)
}
