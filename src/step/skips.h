/* Saying why a step was skipped, and which tensor was at fault. */
#ifndef HALFSTEP_STEP_SKIPS_H
#define HALFSTEP_STEP_SKIPS_H

#include "step/context.h"

/* Sets the context's message from a report in host memory. HALFSTEP_OK or HALFSTEP_COLLAPSED. */
halfstep_status halfstep_explain_skip(halfstep_context *context, const request *r);

#endif
