#include "cuda/device.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define MAJOR(version) ((version) / 1000)
#define MINOR(version) ((version) % 1000 / 10)

halfstep_status explain(halfstep_status status, char *message, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, HALFSTEP_MESSAGE_SIZE, format, arguments);
    va_end(arguments);
    return status;
}

static halfstep_status refuse_driver(char *message)
{
    int driver = 0;
    (void)cudaDriverGetVersion(&driver);
    if (driver == 0)
        return explain(HALFSTEP_UNAVAILABLE, message,
                       "no NVIDIA driver was found. Install one that supports CUDA %d (in a "
                       "container, pass the GPU in), or keep the tensors on the CPU.",
                       MAJOR(CUDART_VERSION));
    return explain(HALFSTEP_UNAVAILABLE, message,
                   "the NVIDIA driver supports CUDA %d.%d, and halfstep's plug-in was built with "
                   "CUDA %d.%d. Update the driver, or rebuild halfstep with an nvcc no newer than "
                   "the driver. " OR_OFFLOAD,
                   MAJOR(driver), MINOR(driver), MAJOR(CUDART_VERSION), MINOR(CUDART_VERSION));
}

static halfstep_status refuse_architecture(const device *d, char *message)
{
    int major = 0, minor = 0;
    (void)cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, d->index);
    (void)cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, d->index);
    return explain(
        HALFSTEP_UNAVAILABLE, message,
        "CUDA device %d has compute capability %d.%d, and halfstep's plug-in has no code "
        "for it (the oldest is %d.%d). Rebuild halfstep with an nvcc that supports this "
        "GPU. " OR_OFFLOAD,
        d->index, major, minor, OLDEST_ARCHITECTURE / 10, OLDEST_ARCHITECTURE % 10);
}

halfstep_status device_status(const device *d, cudaError_t error, const char *action, char *message)
{
    const char *advice = "The cause may be earlier work on this device: run with "
                         "CUDA_LAUNCH_BLOCKING=1 to find it.";
    switch (error) {
    case cudaSuccess:
        return HALFSTEP_OK;
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
        return refuse_driver(message);
    case cudaErrorNoKernelImageForDevice:
        return refuse_architecture(d, message);
    case cudaErrorNoDevice:
        return explain(
            HALFSTEP_UNAVAILABLE, message,
            "the NVIDIA driver shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
    case cudaErrorMemoryAllocation:
        return explain(HALFSTEP_NO_RESOURCES, message,
                       "CUDA device %d: out of memory, so halfstep could not %s. Free a few "
                       "megabytes; in PyTorch, call torch.cuda.empty_cache().",
                       d->index, action);
    case cudaErrorInitializationError:
        advice = "CUDA cannot be used in a process forked after it started: spawn the process.";
        break;
    case cudaErrorInvalidResourceHandle:
        advice = "Pass a stream of this device.";
        break;
    case cudaErrorStreamCaptureImplicit:
    case cudaErrorStreamCaptureInvalidated:
        advice = "Step on the stream that is being captured, and wait for nothing during capture.";
        break;
    default:
        break;
    }
    return explain(HALFSTEP_DEVICE_ERROR, message, "CUDA device %d: could not %s: %s. %s", d->index,
                   action, cudaGetErrorString(error), advice);
}

static cudaError_t find_in_driver(const char *name, void *function_pointer)
{
    void *address = NULL;
#if CUDART_VERSION >= 12050
    const cudaError_t error =
        cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, NULL);
#else
    const cudaError_t error = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, NULL);
#endif
    memcpy(function_pointer, &address, sizeof address);
    return error == cudaSuccess && !address ? cudaErrorInsufficientDriver : error;
}

halfstep_status device_find(int index, device *found, char *message)
{
    found->index = index;
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaSuccess && index >= count)
        return explain(HALFSTEP_UNAVAILABLE, message,
                       "there is no CUDA device %d: this process sees %d. Check the index and "
                       "CUDA_VISIBLE_DEVICES.",
                       index, count);
    if (error == cudaSuccess)
        error = find_in_driver("cuCtxGetCurrent", &found->get_context);
    if (error == cudaSuccess)
        error = find_in_driver("cuCtxSetCurrent", &found->set_context);
    return device_status(found, error, "start CUDA", message);
}

cudaError_t device_enter(const device *d, visit *before)
{
    before->capture_mode = cudaStreamCaptureModeRelaxed;
    if (d->get_context(&before->context) != 0)
        return cudaErrorInitializationError;
    cudaError_t error = cudaSetDevice(d->index);
    if (error == cudaSuccess)
        error = cudaThreadExchangeStreamCaptureMode(&before->capture_mode);
    if (error != cudaSuccess)
        (void)d->set_context(before->context);
    return error;
}

void device_leave(const device *d, visit before)
{
    (void)cudaThreadExchangeStreamCaptureMode(&before.capture_mode);
    (void)d->set_context(before.context);
}
