#include "diagnosis/symptoms.h"

#include <math.h>

#define SLOW_STRICTNESS 10.0

/* A norm that is a mean over many steps is spoiled by one skip. A loss that falls shows that. */
static bool norms_stay_nonfinite(const run *state, double records)
{
    const trend *loss = &state->fast.loss;
    bool learning = loss->count > 0 && state->nan_losses.length == 0.0 &&
                    halfstep_trend_now(loss) < 0.8 * state->loss_at_nan_norms &&
                    loss->level < 0.9 * state->loss_at_nan_norms;
    return state->nan_norms.length >= records && !learning;
}

/* Counts steps as well as records, so that a sparse log agrees with a dense one. */
static bool loss_stays_nan(const run *state)
{
    const double losses = state->nan_losses.length;
    const bool is_shown = state->nan_losses.last.value != 0.0;
    if (losses == 0.0 || state->gave_up)
        return losses > 0.0;
    /* Where steps are skipped, or the loss is unknown, one NaN is just an overflow. */
    const double steps = state->nan_losses.last.step - state->nan_losses.first.step;
    if (state->skips.length > 0.0)
        return fmax(losses, is_shown ? fmax(state->skips.length, steps) : 0.0) >= 5.0;
    const bool has_recovered_before = state->share.bursts >= 4.0;
    if (!state->has_scaler && !has_recovered_before && (state->fast.loss.count > 0 || is_shown))
        return true;
    return losses >= (is_shown ? 2.0 : 3.0);
}

static bool nan_loss(const run *state)
{
    return loss_stays_nan(state) && !(state->has_scaler && state->skips.length > 0.0);
}

static bool collapse(const run *state)
{
    const streak *skips = &state->skips;
    const streak *norms = &state->nan_norms;
    if (nan_loss(state))
        return false;
    /* Calibration from 2^32 takes up to 32 skips, and its losses are finite. */
    bool past_calibration = !state->has_scaler || (state->calibrated && state->scale <= 256.0);
    bool losses_are_nan =
        loss_stays_nan(state) && state->nan_losses.last.value != 0.0 && state->calibrated;
    bool never_applied = !state->has_scaler && !state->calibrated && skips->length >= 8.0;
    return state->gave_up || never_applied || run_hit_bottom(state) ||
           skips->length >= (past_calibration ? 12.0 : 40.0) || losses_are_nan ||
           (norms_stay_nonfinite(state, 3.0) && norms->last.step - norms->first.step >= 40.0);
}

/* A few records from the middle of a run, as people paste them. */
static bool is_excerpt(const run *state)
{
    return state->settled && state->fast.loss.count <= 30 && state->fast.norm.count <= 30;
}

static const blowup *find_blowup(const run *state, bool failed)
{
    double bound = run_loss_bound(state);
    if (halfstep_blowup_of_norm(&state->fast, run_norm_strictness(state)) ||
        halfstep_blowup_of_loss(&state->fast, bound) ||
        (is_excerpt(state) && halfstep_blowup_of_both(&state->fast)) ||
        (failed && halfstep_blowup_begun(&state->fast, bound))) {
        /* A rise that began slowly began before the fast watch saw it. */
        uint64_t since_first_block =
            (state->slow.norm.high - 1) * BLOCK_RECORDS + state->norm_block.count;
        bool older = halfstep_trend_risen(&state->slow.norm, log(10.0)) &&
                     since_first_block > state->fast.norm.high;
        return older ? &state->slow : &state->fast;
    }
    double strictness = failed ? 1.0 : SLOW_STRICTNESS;
    bool slow = halfstep_blowup_of_norm(&state->slow, strictness) ||
                halfstep_blowup_of_loss(&state->slow, strictness * SLOW_BOUND);
    return slow ? &state->slow : NULL;
}

/* Whether the loss has stayed `units` or more above its best level, and beyond its noise there. */
static bool relapsed(const run *state, double units)
{
    const trend *loss = &state->fast.loss;
    /* A loss that never fell may be an adversary's, which rises as the other one learns. */
    bool had_fallen = loss->start > 1.25 * state->best_loss;
    double rise = fmax(had_fallen ? units : 5.0 * units, 1.3 * state->best_bound) *
                  halfstep_blowup_unit(&state->fast, state->best_loss);
    return !state->fast.loss_is_signed && state->best_bound < 1.0 && state->best_loss > 0.0 &&
           state->left_best.value != 0.0 &&
           fmin(loss->level, halfstep_trend_now(loss)) - state->best_loss >= rise;
}

static bool is_sample(const skip_share *share)
{
    return share->first.value != 0.0;
}

static bool skipping(const run *state, const skip_share *share)
{
    double part = halfstep_skip_share_of(share);
    bool sampled = is_sample(share);
    /* A scaler's skips come in bursts of their own, as it searches for the scale. */
    bool plain = !state->has_scaler && !sampled && share->bursts >= 2.0 && share->skips >= 5.0;
    /* In a sparse log, each record stands for many steps. */
    bool sparse = sampled && state->step - share->first.step >= 5.0 * share->steps;
    return (part >= 0.3 && (share->bursts >= 5.0 || plain)) ||
           (part >= 0.095 && share->bursts >= 6.0 && (share->skips >= 10.0 || sparse));
}

/* A scaler may need many skips to come down from the top, but a log should not end in them. */
static bool ends_in_skips(const run *state, bool has_ended)
{
    const double skips = state->skips.length;
    if (!state->has_scaler)
        return skips >= 3.0;
    if (state->scale <= 1.0)
        return skips >= (state->calibrated && !has_ended ? 2.0 : 1.0);
    /* With no loss or norm to vouch for the run, an overflow at so low a scale is all it shows. */
    if (has_ended && state->scale <= 8.0 && state->fast.loss.count + state->fast.norm.count == 0)
        return skips >= 1.0;
    if (state->scale <= 32.0 && skips >= (has_ended && state->fast.loss.count > 0 ? 3.0 : 6.0))
        return true;
    return state->calibrated && skips >= 4.0;
}

/* A sample seldom catches even one of a healthy run's skips. */
static bool skips_often(const skip_share *share, bool has_ended)
{
    const double part = halfstep_skip_share_of(share);
    /* A live run will soon show more, but a paste will not. */
    const double bursts = has_ended && share->steps >= 8.0 && share->skips >= 4.0 ? 2.0 : 4.0;
    return (share->bursts >= bursts && part >= 0.3) ||
           (has_ended && share->bursts >= 3.0 && share->skips >= 6.0 && part >= 0.1) ||
           (is_sample(share) && share->bursts >= 3.0 && share->skips >= 4.0 && part >= 0.15);
}

static doubt find_doubt(const run *state, const skip_share *share, bool has_ended)
{
    /* Under a scaler that is coming down, or beside a counter of skips, a NaN norm is expected. */
    bool norms_explained =
        state->skips.length > 0.0 ||
        (state->total_skips > 0.0 && state->last_good.step > state->nan_norms.last.step);
    if (state->nan_losses.length > 0.0 && state->nan_losses.last.value != 0.0)
        return DOUBT_NAN_LOSSES;
    if (ends_in_skips(state, has_ended))
        return DOUBT_SKIPS;
    /* A log seldom ends just as a healthy run has its first overflow. */
    const bool is_first = has_ended && !state->has_scaler && state->total_nan_norms == 1.0;
    if (!norms_explained && norms_stay_nonfinite(state, state->calibrated && !is_first ? 2.0 : 1.0))
        return DOUBT_NAN_NORMS;
    if (state->has_scale && state->scale < 1.0)
        return DOUBT_LOW_SCALE;
    if (skips_often(share, has_ended))
        return DOUBT_SHARE;
    return !has_ended && relapsed(state, 0.4) ? DOUBT_RELAPSE : DOUBT_NONE;
}

symptoms halfstep_symptoms(const run *state, course *whole)
{
    symptoms found = {.collapsed = collapse(state), .nan_loss = nan_loss(state)};
    const bool failed = found.collapsed || found.nan_loss;
    if (whole) {
        found.ended = halfstep_course_ending(whole, failed);
    } else {
        found.blown_up = find_blowup(state, failed);
        found.relapsed = relapsed(state, 0.6);
    }
    found.low_scale = state->low_scales.length >= (state->scale < 0.25 ? 1.0 : 2.0);
    const bool is_hidden =
        whole && state->has_scaler && !whole->counts_skips && !skipping(state, &state->share);
    found.share = is_hidden ? &whole->sample : &state->share;
    found.skipping = skipping(state, found.share);
    found.doubt = find_doubt(state, found.share, whole != NULL);
    return found;
}
