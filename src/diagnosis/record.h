/* What one record says, for the live watch and for the whole course alike. */
#ifndef HALFSTEP_DIAGNOSIS_RECORD_H
#define HALFSTEP_DIAGNOSIS_RECORD_H

#include <math.h>
#include <stdbool.h>

#include "halfstep.h"

static inline bool has(const halfstep_record *record, uint64_t flag)
{
    return (record->flags & flag) != 0;
}

static inline bool norm_is_finite(const halfstep_record *record)
{
    return has(record, HALFSTEP_HAS_GRAD_NORM) && isfinite(record->grad_norm);
}

static inline bool norm_is_nonfinite(const halfstep_record *record)
{
    return has(record, HALFSTEP_HAS_GRAD_NORM) && !isfinite(record->grad_norm);
}

/* Trainers print 0 or nothing in place of a NaN loss. A loss summed in fp16 can be infinite while
 * its gradients are right. */
static inline bool loss_is_nan(const halfstep_record *record)
{
    if (!has(record, HALFSTEP_HAS_LOSS) || record->loss == 0.0)
        return norm_is_nonfinite(record);
    return isnan(record->loss) || (isinf(record->loss) && !norm_is_finite(record));
}

/* Only a finite value that is not 0 has a level. */
static inline bool loss_is_ordinary(const halfstep_record *record)
{
    return has(record, HALFSTEP_HAS_LOSS) && isfinite(record->loss) && record->loss != 0.0;
}

static inline bool norm_is_ordinary(const halfstep_record *record)
{
    return norm_is_finite(record) && record->grad_norm > 0.0;
}

static inline double span_of(const halfstep_record *record)
{
    return record->span > 0 ? (double)record->span : 1.0;
}

static inline bool is_all_skipped(const halfstep_record *record)
{
    return has(record, HALFSTEP_HAS_SKIPPED) && (double)record->skipped >= span_of(record);
}

/* Whether it has no step number, and still stands for steps that were taken. */
static inline bool is_counted(const halfstep_record *record)
{
    return !has(record, HALFSTEP_HAS_STEP) && !is_all_skipped(record) &&
           has(record, HALFSTEP_HAS_SKIPPED | HALFSTEP_HAS_LOSS | HALFSTEP_HAS_GRAD_NORM);
}

static inline double step_after(double step, const halfstep_record *record)
{
    if (has(record, HALFSTEP_HAS_STEP))
        return (double)record->step;
    return is_counted(record) ? step + span_of(record) : step;
}

#endif
