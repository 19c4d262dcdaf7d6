#include "diagnosis/symptoms.h"

#include <math.h>

/* Block means are steadier than records, but span enough of a run for honest drift. */
#define SLOW_STRICTNESS 10.0

static bool nan_loss(const run *state)
{
    /* Where steps are skipped, or the loss is unknown, one NaN is just an overflow. */
    bool sure = state->skips.length == 0.0 && !state->has_scaler &&
                (state->fast.loss.count > 0 || state->nan_norms.length == 0.0);
    double enough = sure || state->gave_up ? 1.0 : 3.0;
    if (state->skips.length > 0.0 && !state->gave_up)
        enough = 5.0;
    bool scaler_reacts = state->has_scaler && state->skips.length >= (state->gave_up ? 1.0 : 3.0);
    return state->nan_losses.length >= enough && !scaler_reacts;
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
        state->nan_losses.length >= 3.0 && state->calibrated && state->nan_losses.last.value != 0.0;
    return state->gave_up || run_hit_bottom(state) ||
           skips->length >= (past_calibration ? 12.0 : 40.0) ||
           (skips->length >= 3.0 && losses_are_nan) ||
           (norms->length >= 3.0 && norms->last.step - norms->first.step >= 40.0);
}

static const blowup *find_blowup(const run *state, bool failed)
{
    if (halfstep_blowup_of_norm(&state->fast, 1.0) || halfstep_blowup_of_loss(&state->fast, 1.0) ||
        (failed && halfstep_blowup_begun(&state->fast))) {
        /* A rise that began slowly began before the fast watch saw it. */
        uint64_t since_first_block =
            (state->slow.norm.high - 1) * BLOCK_RECORDS + state->norm_block.count;
        bool older = halfstep_trend_risen(&state->slow.norm, log(10.0)) &&
                     since_first_block > state->fast.norm.high;
        return older ? &state->slow : &state->fast;
    }
    double strictness = failed ? 1.0 : SLOW_STRICTNESS;
    bool slow = halfstep_blowup_of_norm(&state->slow, strictness) ||
                halfstep_blowup_of_loss(&state->slow, strictness);
    return slow ? &state->slow : NULL;
}

symptoms halfstep_symptoms(const run *state)
{
    symptoms found = {.collapsed = collapse(state), .nan_loss = nan_loss(state)};
    found.blown_up = find_blowup(state, found.collapsed || found.nan_loss);
    found.low_scale = state->low_scales.length >= (state->scale < 0.25 ? 1.0 : 2.0);
    return found;
}
