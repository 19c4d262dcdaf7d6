#include "diagnosis/run.h"

#include <math.h>

static bool has(const halfstep_record *record, uint64_t flag)
{
    return (record->flags & flag) != 0;
}

static bool norm_is_finite(const halfstep_record *record)
{
    return has(record, HALFSTEP_HAS_GRAD_NORM) && isfinite(record->grad_norm);
}

static bool norm_is_nonfinite(const halfstep_record *record)
{
    return has(record, HALFSTEP_HAS_GRAD_NORM) && !isfinite(record->grad_norm);
}

/* Trainers print 0 or nothing in place of a NaN loss. A loss summed in fp16 can be infinite while
 * its gradients are right. */
static bool loss_is_nan(const halfstep_record *record)
{
    if (!has(record, HALFSTEP_HAS_LOSS) || record->loss == 0.0)
        return norm_is_nonfinite(record);
    return isnan(record->loss) || (isinf(record->loss) && !norm_is_finite(record));
}

static void lengthen(streak *series, double length, point first, point last)
{
    if (series->length == 0.0)
        series->first = first;
    series->length += length;
    series->last = last;
}

static bool fill_block(block *means, point next, point *mean)
{
    if (means->count++ == 0) {
        means->sum = next;
        means->sum.value = 0.0;
    }
    means->sum.value += next.value / BLOCK_RECORDS;
    if (means->count < BLOCK_RECORDS)
        return false;
    means->count = 0;
    *mean = means->sum;
    return true;
}

static void watch_for_blowup(run *state, const halfstep_record *record)
{
    bool has_loss = has(record, HALFSTEP_HAS_LOSS) && isfinite(record->loss);
    bool has_norm = norm_is_finite(record) && record->grad_norm > 0.0;
    point loss = {state->step, record->loss, record->tag};
    point norm = {state->step, has_norm ? log(record->grad_norm) : 0.0, record->tag};
    halfstep_blowup_add(&state->fast, has_loss ? &loss : NULL, has_norm ? &norm : NULL);

    has_loss = has_loss && fill_block(&state->loss_block, loss, &loss);
    has_norm = has_norm && fill_block(&state->norm_block, norm, &norm);
    if (has_loss || has_norm)
        halfstep_blowup_add(&state->slow, has_loss ? &loss : NULL, has_norm ? &norm : NULL);
}

static void note_low_scale(run *state, uint64_t tag)
{
    if (state->has_scale && state->scale < 1.0) {
        point low = {state->step, state->scale, tag};
        lengthen(&state->low_scales, 1.0, low, low);
    }
}

static void note_applied(run *state, double step, uint64_t tag)
{
    state->calibrated = 1;
    state->gave_up = 0;
    state->skips.length = 0.0;
    state->last_good = (point){step, 0.0, tag};
    note_low_scale(state, tag);
}

static void count_skips(run *state, double count)
{
    state->total_skips += count;
    state->startup_skips += state->calibrated ? 0.0 : count;
}

static void note_skips(run *state, double count, double first_step, uint64_t tag)
{
    lengthen(&state->skips, count, (point){first_step, state->scale, tag},
             (point){state->step, state->scale, tag});
}

/* Returns how many times the scale has halved since it was last seen; negative if it has grown. */
static double note_scale(run *state, const halfstep_record *record)
{
    if (!has(record, HALFSTEP_HAS_LOSS_SCALE) || !(record->loss_scale >= 0.0))
        return 0.0;
    bool deferred = has(record, HALFSTEP_HAS_SAMPLE_SIZE) && record->sample_size > 0.0;
    double scale = record->loss_scale * (deferred ? record->sample_size : 1.0);
    state->has_sample_size = deferred && record->sample_size != 1.0;
    /* Sample sizes differ from step to step, which would pass for a move of the scale. */
    bool moved = state->has_scale && scale != state->scale && !deferred;
    double halvings = moved ? round(log2(state->scale / scale)) : 0.0;
    state->has_scaler |=
        record->loss_scale != 1.0 || (has(record, HALFSTEP_HAS_SKIPPED) && record->skipped > 0);
    state->has_scale = 1;
    state->scale = scale;
    if (scale >= 1.0)
        state->low_scales.length = 0.0;
    return halvings;
}

/* A record all of whose steps were skipped. `advance` is how far the step count moved. */
static void add_skipped(run *state, const halfstep_record *record, double advance, double halvings)
{
    double count = (double)record->skipped;
    if (!has(record, HALFSTEP_HAS_STEP)) {
        state->unplaced_skips += count;
    } else if (advance > count + state->unplaced_skips) {
        note_applied(state, state->step - count, 0);
        state->nan_losses.length = state->nan_norms.length = 0.0;
    }
    if (halvings < 0.0) {
        /* Only clean steps raise the scale, or else the run was started again. */
        state->skips.length = 0.0;
        state->calibrated = state->calibrated && halvings > -4.0;
    }
    double first = has(record, HALFSTEP_HAS_STEP) ? fmax(0.0, state->step - count + 1.0)
                                                  : state->last_good.step + 1.0;
    count_skips(state, count);
    note_skips(state, count, first, record->tag);
}

/* A record that says that some or all of its steps were applied. */
static void add_applied(run *state, const halfstep_record *record)
{
    double skipped = (double)record->skipped;
    count_skips(state, skipped);
    /* With no norm to show for it, the last step was among the skipped. */
    double trailing = norm_is_finite(record) || !state->has_scaler ? 0.0 : skipped;
    note_applied(state, state->step - trailing, record->tag);
    if (trailing > 0.0)
        note_skips(state, trailing, state->last_good.step + 1.0, record->tag);
}

/* A record that does not say whether it was skipped. Returns whether any step was applied. */
static bool add_unknown(run *state, const halfstep_record *record, double advance, double halvings)
{
    double known = state->unplaced_skips;
    double inferred = 0.0;
    if (known == 0.0 && !norm_is_finite(record)) {
        inferred = fmax(0.0, fmin(halvings, advance));
        count_skips(state, inferred);
    }
    bool still_falling = known + inferred >= 3.0 && run_hit_bottom(state);
    bool applied = advance > known + inferred && !still_falling && !loss_is_nan(record) &&
                   !norm_is_nonfinite(record);
    if (applied)
        note_applied(state, state->step - known - inferred, record->tag);
    else if (advance > known + inferred && state->low_scales.length == 0.0)
        note_low_scale(state, record->tag);
    if (inferred > 0.0)
        note_skips(state, inferred, state->last_good.step + 1.0, record->tag);
    return applied || (known + inferred == 0.0 && state->skips.length == 0.0);
}

static void note_nonfinite(run *state, const halfstep_record *record, bool applied)
{
    point here = {state->step, has(record, HALFSTEP_HAS_LOSS), record->tag};
    if (loss_is_nan(record))
        lengthen(&state->nan_losses, 1.0, here, here);
    else if (has(record, HALFSTEP_HAS_LOSS) || (applied && norm_is_finite(record)))
        state->nan_losses.length = 0.0;
    if (norm_is_nonfinite(record)) {
        lengthen(&state->nan_norms, 1.0, here, here);
        state->total_nan_norms++;
    } else if (norm_is_finite(record)) {
        state->nan_norms.length = 0.0;
    }
}

void halfstep_run_add(run *state, const halfstep_record *record)
{
    double span = record->span > 0 ? (double)record->span : 1.0;
    bool told = has(record, HALFSTEP_HAS_SKIPPED);
    bool skipped = told && (double)record->skipped >= span;
    bool measured = has(record, HALFSTEP_HAS_LOSS | HALFSTEP_HAS_GRAD_NORM);
    bool numbered = has(record, HALFSTEP_HAS_STEP);
    bool counted = !numbered && !skipped && (told || measured);
    double step = numbered ? (double)record->step : state->step + (counted ? span : 0.0);
    double advance = step - state->step;
    state->step = step;
    state->records++;

    double halvings = note_scale(state, record);
    bool applied = !skipped;
    if (skipped)
        add_skipped(state, record, advance, halvings);
    else if (told)
        add_applied(state, record);
    else
        applied = add_unknown(state, record, advance, halvings);
    if (numbered || counted) {
        /* A step's own line may come just after the next one's skip, so a little carries over. */
        state->unplaced_skips = told ? 0.0 : fmax(0.0, fmin(2.0, state->unplaced_skips - advance));
    }

    note_nonfinite(state, record, applied);
    if (applied && measured && !loss_is_nan(record))
        watch_for_blowup(state, record);
    if (has(record, HALFSTEP_GAVE_UP) && !state->gave_up) {
        state->gave_up = 1;
        state->gave_up_tag = record->tag;
    }
}
