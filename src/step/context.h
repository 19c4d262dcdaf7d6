/* What a context holds. */
#ifndef HALFSTEP_STEP_CONTEXT_H
#define HALFSTEP_STEP_CONTEXT_H

#include "cpu/cpu.h"
#include "step/messages.h"

struct halfstep_context {
    backend *engine;
    cpu_backend *cpu; /* the same, or NULL if the data is on a GPU and cannot be read here */

    /* The last plan. */
    scratch groups;    /* planned_group */
    scratch tensors;   /* planned_tensor */
    scratch described; /* halfstep_tensor: what each of those was planned from */
    scratch written;   /* the buffers that it writes, sorted */
    size_t written_count;
    size_t reusable_count; /* its tensors, if their state passed every check; else 0 */

    scratch listed_weights; /* a hash table, to find a tensor that is listed twice */
    scratch tensor_reports; /* for a job without its own */
    char message[HALFSTEP_MESSAGE_SIZE];
};

/* Where the last plan's tensor `index` came from. */
static inline origin origin_of(const halfstep_context *context, size_t index)
{
    const planned_tensor *planned = context->tensors.data;
    const halfstep_tensor *described = context->described.data;
    size_t first = index;
    while (first > 0 && planned[first - 1].group == planned[index].group)
        first--;
    return (origin){described[index].name, planned[index].group, index - first};
}

#endif
