/* The double's driver, devices and memory. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

enum { PINNED = -1, MALLOC_ALIGNMENT = 256 };

typedef struct allocation {
    struct allocation *next;
    char *pages, *start;
    size_t page_bytes, bytes;
    int device;
} allocation;

double_controls cuda_double = {
    .driver_version = CUDART_VERSION, .device_count = DEVICES, .current_device = -1};

static allocation *allocations;
static int running_device = -1;
static char contexts[DEVICES];

/* The linker sends the launch code's allocations here. */
void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size)
{
    const bool fails = cuda_double.failing_calloc > 0 && --cuda_double.failing_calloc == 0;
    return fails ? NULL : __real_calloc(count, size);
}

void *new_object(size_t bytes)
{
    void *object = __real_calloc(1, bytes);
    if (!object)
        abort();
    return object;
}

int require_device(void)
{
    if (cuda_double.current_device < 0)
        misused("no device was selected");
    return cuda_double.current_device;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorIllegalAddress ? "an illegal memory access" : "some error";
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = cuda_double.driver_version;
    return cudaSuccess;
}

static int get_context(void **context)
{
    *context = cuda_double.current_device < 0 ? NULL : &contexts[cuda_double.current_device];
    return cuda_double.forked;
}

static int set_context(void *context)
{
    cuda_double.current_device = context ? (int)((char *)context - contexts) : -1;
    return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **address, unsigned version,
                                             unsigned long long flags, void *status)
{
    (void)version, (void)flags, (void)status;
    MAY_FAIL();
    *address = NULL;
    if (strcmp(name, "cuCtxGetCurrent") == 0)
        *address = (void *)get_context;
    if (strcmp(name, "cuCtxSetCurrent") == 0)
        *address = (void *)set_context;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    MAY_FAIL();
    if (cuda_double.driver_version < CUDART_VERSION)
        return cudaErrorInsufficientDriver;
    *count = cuda_double.device_count;
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    (void)device;
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? 6 : 1;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    MAY_FAIL();
    if (device < 0 || device >= cuda_double.device_count)
        return cudaErrorInvalidDevice;
    cuda_double.current_device = device;
    cuda_double.devices_with_context |= 1U << device;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    if (cuda_double.refuses_capture_mode)
        return cudaErrorInvalidValue;
    const int previous = cuda_double.capture_mode;
    cuda_double.capture_mode = *mode;
    *mode = (enum cudaStreamCaptureMode)previous;
    return cudaSuccess;
}

static void protect(const allocation *a)
{
    const bool open =
        a->device == PINNED || a->device == running_device || cuda_double.host_is_device;
    mprotect(a->pages, a->page_bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void set_running_device(int device)
{
    running_device = device;
    for (const allocation *a = allocations; a && !cuda_double.host_is_device; a = a->next)
        if (a->device != PINNED)
            protect(a);
}

static cudaError_t allocate(void **memory, size_t bytes, int device)
{
    MAY_FAIL();
    note_unsafe_call();
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t padded = (bytes + MALLOC_ALIGNMENT - 1) / MALLOC_ALIGNMENT * MALLOC_ALIGNMENT;
    const size_t page_bytes = (padded + page - 1) / page * page;
    char *pages = mmap(NULL, page_bytes + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages, page_bytes, PROT_READ | PROT_WRITE) != 0)
        return cudaErrorMemoryAllocation;
    memset(pages, 0xAB, page_bytes);
    allocation *a = new_object(sizeof *a);
    *a = (allocation){allocations, pages, pages + page_bytes - padded, page_bytes, bytes, device};
    protect(a);
    allocations = a;
    cuda_double.allocations++;
    cuda_double.live_resources++;
    *memory = a->start;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    return allocate(memory, bytes, require_device());
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    (void)flags;
    require_device();
    return allocate(memory, bytes, PINNED);
}

/* The addresses stay reserved, so a later use faults. */
static cudaError_t release(const void *memory, bool pinned)
{
    note_unsafe_call();
    finish_all_streams();
    allocation **link = &allocations;
    while (*link && (*link)->start != memory)
        link = &(*link)->next;
    allocation *a = *link;
    if (!a || (a->device == PINNED) != pinned)
        misused("freeing what was not allocated that way");
    *link = a->next;
    mprotect(a->pages, a->page_bytes, PROT_NONE);
    madvise(a->pages, a->page_bytes, MADV_DONTNEED);
    free(a);
    cuda_double.live_resources--;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory)
{
    return release(memory, false);
}

cudaError_t cudaFreeHost(void *memory)
{
    return release(memory, true);
}

static const allocation *holder_of(const void *address, size_t bytes)
{
    for (const allocation *a = allocations; a; a = a->next)
        if ((uintptr_t)address - (uintptr_t)a->start < a->bytes)
            return (uintptr_t)address - (uintptr_t)a->start + bytes <= a->bytes ? a : NULL;
    return NULL;
}

bool is_pinned(const void *address)
{
    const allocation *a = holder_of(address, 1);
    return a && a->device == PINNED;
}

void check_range(const void *address, size_t bytes)
{
    if (cuda_double.host_is_device)
        return;
    const allocation *a = holder_of(address, bytes);
    if (!a || a->device != running_device)
        misused("a pointer is not in the memory of the device that uses it");
}

void check_device_access(const void *address, unsigned bytes)
{
    if ((uintptr_t)address % bytes != 0)
        misused("a wide access is misaligned");
    check_range(address, bytes);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer)
{
    MAY_FAIL();
    cuda_double.pointer_queries++;
    const allocation *a = holder_of(pointer, 1);
    *found =
        (struct cudaPointerAttributes){cudaMemoryTypeDevice, require_device(), (void *)pointer};
    if (a && a->device == PINNED)
        *found =
            (struct cudaPointerAttributes){cudaMemoryTypeHost, found->device,
                                           cuda_double.pinned_is_unmapped ? NULL : (void *)pointer};
    else if (a)
        found->device = a->device;
    else if (!cuda_double.host_is_device)
        *found = (struct cudaPointerAttributes){cudaMemoryTypeUnregistered, -2, NULL};
    return cudaSuccess;
}
