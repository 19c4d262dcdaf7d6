/* Checking one tensor's description. Each call fills in its own fields of the planned tensor. */
#ifndef HALFSTEP_STEP_TENSORS_H
#define HALFSTEP_STEP_TENSORS_H

#include "kernel/backend.h"
#include "step/messages.h"

#define MAX_ELEMENTS (UINT64_C(1) << 48)

typedef struct tensor_check {
    const halfstep_tensor *tensor;
    const origin *where;
    planned_tensor *planned;
    char *message;
} tensor_check;

static inline bool is_type(halfstep_type type)
{
    return type == HALFSTEP_FP32 || type == HALFSTEP_FP16 || type == HALFSTEP_BF16;
}

static inline uint64_t int8_blocks_in(uint64_t size)
{
    return (size + HALFSTEP_INT8_BLOCK - 1) / HALFSTEP_INT8_BLOCK;
}

static inline bool is_step_count(int64_t steps)
{
    return steps >= 0 && steps < INT64_MAX;
}

/* What is wrong with a buffer of elements `width` bytes wide, or NULL. */
static inline const char *buffer_problem(const void *buffer, uint64_t count, size_t width)
{
    if (count == 0 || width == 0)
        return NULL;
    if (!buffer)
        return "is NULL";
    if (((uintptr_t)buffer & (width - 1)) != 0)
        return "is not aligned for its type";
    return count * width > UINTPTR_MAX - (uintptr_t)buffer ? "runs past the end of memory" : NULL;
}

/* First, since the others rely on the size. */
halfstep_status halfstep_plan_size(const tensor_check *c);
halfstep_status halfstep_plan_grad(const tensor_check *c);
halfstep_status halfstep_plan_weight(const tensor_check *c);
halfstep_status halfstep_plan_moment(const tensor_check *c, int index);
halfstep_status halfstep_plan_steps(const tensor_check *c, bool readable);

#endif
