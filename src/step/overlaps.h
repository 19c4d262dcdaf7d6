/* Refusing memory that is shared with a weight or its state, on which the threads would race. */
#ifndef HALFSTEP_STEP_OVERLAPS_H
#define HALFSTEP_STEP_OVERLAPS_H

#include "step/context.h"

/* Checks the plan's weights and state against each other, and sorts them for the calls below. */
halfstep_status halfstep_check_written(halfstep_context *context, const plan *work);

/* Checks the gradient of the plan's tensor `index` against them. */
halfstep_status halfstep_check_grad_apart(halfstep_context *context, size_t index);

/* Checks one of the job's own buffers, which may be NULL. */
halfstep_status halfstep_check_apart(halfstep_context *context, const char *name,
                                     const void *buffer, uint64_t bytes);

/* Whether a buffer shares memory with any of one tensor's. */
bool halfstep_overlaps_tensor(const planned_tensor *t, const void *buffer, uint64_t bytes);

#endif
