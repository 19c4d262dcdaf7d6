/* From the caller's groups to a checked plan, which lives in the context until its next call. */
#ifndef HALFSTEP_STEP_PLAN_H
#define HALFSTEP_STEP_PLAN_H

#include "step/context.h"

/* Without `updating`, only the gradients are looked at. */
halfstep_status halfstep_plan(halfstep_context *context, const halfstep_job *job, bool updating,
                              plan *work);

#endif
