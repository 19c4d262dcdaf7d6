#include "step/context.h"

#include "step/descriptions.h"
#include "step/plugin.h"

const char *halfstep_version(void)
{
    return HALFSTEP_VERSION;
}

static halfstep_status open_backend(const halfstep_options *given, halfstep_context *context,
                                    char *message)
{
    halfstep_options options = halfstep_options_defaults();
    halfstep_status status = HALFSTEP_OK;
    if (given)
        status =
            halfstep_import(&halfstep_options_type, &options, given, given->struct_size, message);
    if (status != HALFSTEP_OK)
        return status;
    if (options.device == HALFSTEP_CUDA)
        return halfstep_open_cuda(&options, &context->engine, message);
    if (options.device != HALFSTEP_CPU)
        return halfstep_refuse(message, "device is %d. Use HALFSTEP_CPU or HALFSTEP_CUDA.",
                               (int)options.device);
    if (options.threads < 0 || options.threads > MAX_THREADS)
        return halfstep_refuse(message, "threads is %lld. Use 1 to %d, or 0 for one on each CPU.",
                               (long long)options.threads, MAX_THREADS);
    status = halfstep_cpu_create(&options, &context->cpu, message);
    if (status == HALFSTEP_OK)
        context->engine = &context->cpu->base;
    return status;
}

halfstep_status halfstep_create(const halfstep_options *options, halfstep_context **context,
                                char *message)
{
    char unread[HALFSTEP_MESSAGE_SIZE];
    if (!message)
        message = unread;
    message[0] = '\0';
    if (!context)
        return halfstep_refuse(message, "context is NULL. Pass the address of a pointer.");
    *context = NULL;
    halfstep_context *created = calloc(1, sizeof *created);
    if (!created)
        return halfstep_out_of_memory(message);
    const halfstep_status status = open_backend(options, created, message);
    if (status == HALFSTEP_OK)
        *context = created;
    else
        free(created);
    return status;
}

void halfstep_destroy(halfstep_context *context)
{
    if (!context)
        return;
    context->engine->destroy(context->engine);
    free(context->groups.data);
    free(context->tensors.data);
    free(context->described.data);
    free(context->written.data);
    free(context->listed_weights.data);
    free(context->tensor_reports.data);
    free(context);
}

const char *halfstep_message(const halfstep_context *context)
{
    return context ? context->message : "there is no context. Create one with halfstep_create.";
}

const char *halfstep_target(const halfstep_context *context)
{
    return context ? context->engine->name : "";
}

int halfstep_threads(const halfstep_context *context)
{
    const bool pooled = context && context->cpu && context->cpu->own_pool;
    return pooled ? halfstep_pool_threads(context->cpu->own_pool) : 0;
}

const char *halfstep_usable_target(size_t index)
{
    const cpu_target *target = halfstep_cpu_usable_target(index);
    return target ? target->name : NULL;
}
