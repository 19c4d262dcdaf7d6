#include "diagnosis/course.h"

#include <math.h>

#include "diagnosis/record.h"

static void append(curve *values, point next, double span)
{
    const double since =
        values->count ? next.step - values->readings[values->count - 1].at.step : 0;
    values->is_of_means =
        (values->is_of_means || values->count == 1) && span >= 500.0 && since > 0.0;
    values->readings[values->count++] =
        (reading){.at = next, .steps = fmax(fmax(span, since), 1.0)};
}

static void sample(course *past, const halfstep_record *record)
{
    past->counts_skips |= has(record, HALFSTEP_HAS_SKIPPED) && record->skipped > 0;
    if (!has(record, HALFSTEP_HAS_LOSS | HALFSTEP_HAS_GRAD_NORM))
        return;
    const bool is_spoiled = loss_is_nan(record) || norm_is_nonfinite(record);
    /* Until a record is sound, the scaler may be coming down from the top. */
    if (is_spoiled && past->has_updated)
        halfstep_skip_share_add_skips(&past->sample, 1.0, !past->was_spoiled,
                                      (point){past->step, 1.0, record->tag});
    halfstep_skip_share_add_steps(&past->sample, 1.0);
    past->was_spoiled = is_spoiled;
    past->has_updated |= !is_spoiled;
}

void halfstep_course_add(course *past, const halfstep_record *record)
{
    const double span = span_of(record);
    const bool skipped = is_all_skipped(record);
    past->step = step_after(past->step, record);
    sample(past, record);

    /* A skipped step has a loss like any other, but its norm may be an earlier step's. */
    const bool has_norm = !skipped && norm_is_ordinary(record);
    if (has_norm)
        append(&past->norms, (point){past->step, record->grad_norm, record->tag}, span);

    const point loss = {past->step, record->loss, record->tag};
    if (loss_is_ordinary(record))
        append(&past->losses, loss, span);
    /* A policy's loss is 0 at times, and a sum in fp16 infinite, beside gradients that are right.
     * A scaler that is coming down may spoil the first losses. */
    const bool is_excused = has_norm || (skipped && past->losses.count == 0);
    if (loss_is_ordinary(record) || (has(record, HALFSTEP_HAS_LOSS) && !is_excused))
        past->last[past->loss_count++ % ENDING_LOSSES] = loss;
}
