#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* for dladdr */
#endif

#include "step/plugin.h"

#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include "cpu/cpu.h"
#include "cpu/float_mode.h"
#include "cuda/plugin_api.h"
#include "step/messages.h"

#define PLUGIN_NAME "libhalfstep_cuda.so"
#define HOW_TO_GET_IT                                                                              \
    "Install a wheel that holds it, or rebuild halfstep with nvcc on the PATH. In PyTorch, "       \
    "offload=True needs no plug-in."

enum { PATH_SIZE = 4096 };

/* The plug-in beside the file that holds this code, or else a name for the loader to look up. */
static const char *default_path(char path[PATH_SIZE])
{
    static const char inside_this_file = 0;
    Dl_info self;
    const char *slash =
        dladdr(&inside_this_file, &self) && self.dli_fname ? strrchr(self.dli_fname, '/') : NULL;
    if (!slash)
        return PLUGIN_NAME;
    const int length = snprintf(path, PATH_SIZE, "%.*s/" PLUGIN_NAME, (int)(slash - self.dli_fname),
                                self.dli_fname);
    return length < PATH_SIZE && access(path, F_OK) == 0 ? path : PLUGIN_NAME;
}

/* A plug-in is never unloaded: the driver keeps pointers to its code. */
static const cuda_plugin *load(const char *path, char *message)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) {
        (void)halfstep_refuse(message, "the CUDA plug-in did not load (%.300s). " HOW_TO_GET_IT,
                              dlerror());
        return NULL;
    }
    const cuda_plugin *plugin = dlsym(library, "halfstep_cuda_plugin");
    (void)dlclose(library);
    if (!plugin) {
        (void)halfstep_refuse(message, "%.300s is not halfstep's CUDA plug-in. " HOW_TO_GET_IT,
                              path);
        return NULL;
    }
    if (strcmp(plugin->version, HALFSTEP_VERSION) != 0 || plugin->layout != PLUGIN_LAYOUT) {
        (void)halfstep_refuse(message,
                              "the CUDA plug-in %.300s (version %.20s) is from another build than "
                              "this halfstep " HALFSTEP_VERSION ". Reinstall both together.",
                              path, plugin->version);
        return NULL;
    }
    return plugin;
}

halfstep_status halfstep_open_cuda(const halfstep_options *options, backend **opened, char *message)
{
    if (options->device_index < 0)
        return halfstep_refuse(message, "device_index is %d. It must be 0 or more.",
                               (int)options->device_index);
    char path[PATH_SIZE];
    const cuda_plugin *plugin =
        load(options->cuda_plugin ? options->cuda_plugin : default_path(path), message);
    if (!plugin)
        return HALFSTEP_UNAVAILABLE;

    halfstep_options on_the_cpu = halfstep_options_defaults();
    on_the_cpu.target = "portable";
    on_the_cpu.threads = 1;
    cpu_backend *reference;
    halfstep_status status = halfstep_cpu_create(&on_the_cpu, &reference, message);
    if (status != HALFSTEP_OK)
        return status;
    const fenv_t callers = enter_default_float_mode();
    status = plugin->open(options->device_index, &reference->base, opened, message);
    restore_float_mode(&callers);
    reference->base.destroy(&reference->base);
    return status;
}
