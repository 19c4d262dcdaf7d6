#include "diagnosis/evidence.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "diagnosis/advice.h"
#include "diagnosis/symptoms.h"

static const char *const names[] = {
    [HALFSTEP_VERDICT_HEALTHY] = "healthy",   [HALFSTEP_VERDICT_DIVERGED] = "diverged",
    [HALFSTEP_VERDICT_COLLAPSE] = "collapse", [HALFSTEP_VERDICT_LOW_SCALE] = "low-scale",
    [HALFSTEP_VERDICT_NAN_LOSS] = "nan-loss", [HALFSTEP_VERDICT_SKIPPING] = "skipping",
    [HALFSTEP_VERDICT_UNCLEAR] = "unclear",
};

__attribute__((format(printf, 2, 3))) static void say(halfstep_diagnosis *result,
                                                      const char *format, ...)
{
    size_t used = strlen(result->evidence);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result->evidence + used, sizeof result->evidence - used, format, arguments);
    va_end(arguments);
}

/* Keeps the tags ascending and distinct. */
static void cite(halfstep_diagnosis *result, uint64_t tag)
{
    size_t at = 0;
    while (at < result->tag_count && result->tags[at] < tag)
        at++;
    bool known = at < result->tag_count && result->tags[at] == tag;
    if (tag != 0 && !known && result->tag_count < HALFSTEP_MAX_TAGS) {
        memmove(result->tags + at + 1, result->tags + at, (result->tag_count - at) * sizeof tag);
        result->tags[at] = tag;
        result->tag_count++;
    }
}

static void cite_streak(halfstep_diagnosis *result, const streak *series)
{
    if (series->length > 0.0) {
        cite(result, series->first.tag);
        cite(result, series->last.tag);
    }
}

/* The value before a rise is shown only where it is a record's own, and not a block's mean. */
static void cite_rise(halfstep_diagnosis *result, const trend *series, bool of_records)
{
    if (of_records)
        cite(result, series->before.tag);
    if (series->high > 0) {
        cite(result, series->first.tag);
        cite(result, series->peak.tag);
    }
}

static void conclude(halfstep_diagnosis *result, halfstep_verdict verdict, double first_bad_step)
{
    result->verdict = verdict;
    result->first_bad_step = (int64_t)fmin(fmax(first_bad_step, 0.0), (double)LARGEST_STEP);
}

static void describe_rise(halfstep_diagnosis *result, const run *state, const blowup *watch)
{
    const bool of_records = watch == &state->fast;
    const trend *norm = &watch->norm;
    const trend *loss = &watch->loss;
    double onset = loss->first.step;
    if (watch->norm_leapt) {
        onset = watch->norm_onset.step;
        cite(result, of_records ? watch->norm_onset.tag : 0);
    } else if (norm->high > 0 && (loss->high == 0 || norm->high >= 2)) {
        onset = norm->first.step;
    }
    conclude(result, HALFSTEP_VERDICT_DIVERGED, onset);
    if (norm->high > 0) {
        say(result, "The gradient norm rose from %.3g to %.3g by step %.0f. ",
            exp(norm->before.value), exp(norm->peak.value), norm->peak.step);
        cite_rise(result, norm, of_records);
    }
    if (loss->high > 0) {
        say(result, "The loss rose from %.3g to %.3g by step %.0f. ",
            fmin(loss->level, loss->before.value), loss->peak.value, loss->peak.step);
        if (norm->high == 0)
            cite_rise(result, loss, of_records);
    }
}

static const char *scale_name(const run *state)
{
    return state->has_sample_size ? "loss scale times sample size" : "loss scale";
}

static double first_collapsed_step(const run *state)
{
    const streak *skips = &state->skips, *low = &state->low_scales;
    /* The steps that were applied on the way down to a vanishing scale were no good ones. */
    if (low->length > skips->length && state->scale < VANISHED_SCALE)
        return low->first.step;
    return skips->length > 0.0 ? skips->first.step : state->last_good.step + 1.0;
}

static void describe_collapse(halfstep_diagnosis *result, const run *state)
{
    const streak *skips = &state->skips;
    if (run_scale_sank(state)) {
        say(result,
            "Steps were applied between skips, but the %s sank to %g, where gradients round to 0. ",
            scale_name(state), state->scale);
        cite(result, state->low_scales.first.tag);
        cite(result, skips->length > 0.0 ? skips->last.tag : 0);
    } else if (skips->length > 0.0) {
        /* Skips are inferred from a scale that halves, until it is 0 or no longer shown. */
        const bool goes_on =
            (state->nan_norms.length > 0.0 || (state->has_scale && state->scale == 0.0)) &&
            skips->last.step < state->step;
        say(result, "%s%.0f %s skipped in a row", goes_on ? "At least " : "", skips->length,
            skips->length == 1.0 ? "step was" : "steps were");
        if (state->has_scaler && skips->first.value != state->scale)
            say(result, ", while the %s fell to %g", scale_name(state), state->scale);
        else if (state->has_scaler)
            say(result, ", at a %s of %g", scale_name(state), state->scale);
        say(result, ". ");
        cite_streak(result, skips);
    } else if (state->nan_norms.length > 0.0) {
        say(result, "The gradient norm has not been finite since step %.0f. ",
            state->nan_norms.first.step);
        cite(result, state->nan_norms.first.tag);
    }
    if (state->gave_up) {
        say(result, "Training then stopped. ");
        cite(result, state->gave_up_tag);
    }
}

/* An update with a NaN norm spoils the weights, a record before the loss shows it. */
static bool norm_was_nan_first(const run *state)
{
    return state->total_skips == 0.0 && state->nan_norms.length == state->nan_losses.length + 1.0 &&
           state->nan_norms.first.step < state->nan_losses.first.step;
}

static double first_nan_step(const run *state)
{
    return (norm_was_nan_first(state) ? state->nan_norms : state->nan_losses).first.step;
}

static void describe_nan_loss(halfstep_diagnosis *result, const run *state)
{
    const streak *losses = &state->nan_losses;
    if (norm_was_nan_first(state)) {
        say(result, "The gradient norm is not finite at step %.0f. ", state->nan_norms.first.step);
        cite(result, state->nan_norms.first.tag);
    }
    say(result, "From step %.0f on, the loss is NaN (some trainers log that as 0, or omit it). ",
        losses->first.step);
    cite_streak(result, losses);
}

static void describe_health(halfstep_diagnosis *result, const run *state)
{
    if (state->records == 0) {
        say(result, "No step has been recorded. ");
    } else if (state->total_skips == 0.0) {
        say(result, "There is no blow-up and no lasting NaN. ");
    } else {
        say(result, "Skipped steps: %.0f, of which %.0f came before the first update. ",
            state->total_skips, state->startup_skips);
    }
    if (state->total_skips == 0.0 && state->total_nan_norms > 0.0) {
        say(result, "Non-finite norms, as on steps that fp16 skips: %.0f. ",
            state->total_nan_norms);
    }
    if (state->has_scaler)
        say(result, "The %s is now %g. ", scale_name(state), state->scale);
    if (state->fast.norm.high_in_a_row > 0)
        say(result, "The last norm is over 3 times its usual level: watch it. ");
}

static void describe_relapse(halfstep_diagnosis *result, halfstep_verdict verdict, const run *state)
{
    conclude(result, verdict, state->left_best.step);
    say(result, "The loss has risen from %.3g to %.3g. ", state->best_loss,
        halfstep_trend_now(&state->fast.loss));
    cite(result, state->left_best.tag);
    cite(result, state->fast.loss.before.tag);
}

static void describe_share(halfstep_diagnosis *result, halfstep_verdict verdict,
                           const skip_share *share)
{
    conclude(result, verdict, share->first.step);
    double percent = 100.0 * halfstep_skip_share_of(share);
    if (share->first.value != 0.0)
        say(result,
            "In %.0f records, or %.0f%% of those since the first, the loss or the norm is "
            "not finite. ",
            share->skips, percent);
    else
        say(result, "%.0f steps were skipped: %.0f%% of those shown since the first. ",
            share->skips, percent);
    cite(result, share->first.tag);
}

static void describe_ending(halfstep_diagnosis *result, const streak *series, const char *what)
{
    conclude(result, HALFSTEP_VERDICT_UNCLEAR, series->first.step);
    if (series->length == 1.0)
        say(result, "The last record has %s. ", what);
    else
        say(result, "The last %.0f records have %s. ", series->length, what);
    cite(result, series->first.tag);
}

static void describe_lapse(halfstep_diagnosis *result, const lapse *found, const char *name)
{
    const double from = found->before.value;
    switch (found->kind) {
    case LAPSE_NONE:
        return;
    case LAPSE_RISE:
        say(result, "The %s rose from %.3g to %.3g by step %.0f", name, from, found->peak.value,
            found->peak.step);
        if (found->now != found->peak.value)
            say(result, ", and ends at %.3g", found->now);
        say(result, ". ");
        break;
    case LAPSE_OUTLIER:
        say(result, "The %s leapt from %.3g to %.3g, and too little follows to show a recovery. ",
            name, from, found->peak.value);
        break;
    case LAPSE_STUCK:
        say(result, "The %s stays at exactly %g, which can hide a NaN. ", name, found->now);
        break;
    case LAPSE_EXTREME:
        say(result, "The %s is %.3g, and began at %.3g. ", name, found->now, from);
        break;
    }
    cite(result, found->before.tag);
    cite(result, found->first.tag);
    cite(result, found->peak.tag);
}

static void describe_lapses(halfstep_diagnosis *result, const ending *found)
{
    const bool by_norm = found->loss.kind == LAPSE_NONE || found->norm.kind == LAPSE_RISE;
    conclude(result, found->has_diverged ? HALFSTEP_VERDICT_DIVERGED : HALFSTEP_VERDICT_UNCLEAR,
             (by_norm ? found->norm : found->loss).first.step);
    describe_lapse(result, &found->norm, "gradient norm");
    describe_lapse(result, &found->loss, "loss");
}

static void describe_doubt(halfstep_diagnosis *result, const run *state, const symptoms *found)
{
    const halfstep_verdict unclear = HALFSTEP_VERDICT_UNCLEAR;
    switch (found->doubt) {
    case DOUBT_NONE:
        if (found->ended.loss.kind != LAPSE_NONE || found->ended.norm.kind != LAPSE_NONE)
            describe_lapses(result, &found->ended);
        else
            describe_health(result, state);
        break;
    case DOUBT_RELAPSE:
        describe_relapse(result, unclear, state);
        break;
    case DOUBT_NAN_LOSSES:
        describe_ending(result, &state->nan_losses, "a NaN loss");
        break;
    case DOUBT_NAN_NORMS:
        describe_ending(result, &state->nan_norms, "a non-finite gradient norm");
        break;
    case DOUBT_SKIPS:
        conclude(result, unclear, state->skips.first.step);
        describe_collapse(result, state);
        break;
    case DOUBT_SHARE:
        describe_share(result, unclear, found->share);
        break;
    case DOUBT_LOW_SCALE:
        conclude(result, unclear, state->step);
        say(result, "The %s has just fallen to %g. ", scale_name(state), state->scale);
        cite(result, state->skips.length > 0.0 ? state->skips.last.tag : state->last_good.tag);
        break;
    }
}

static void describe(halfstep_diagnosis *result, const run *state, course *whole)
{
    const symptoms found = halfstep_symptoms(state, whole);
    const streak *low = &state->low_scales;
    if (found.blown_up) {
        describe_rise(result, state, found.blown_up);
    } else if (found.relapsed) {
        describe_relapse(result, HALFSTEP_VERDICT_DIVERGED, state);
    } else if (found.ended.has_diverged) {
        describe_lapses(result, &found.ended);
        /* A norm that was never finite again had blown up before the loss showed it. */
        const streak *norms = &state->nan_norms;
        if (found.collapsed && norms->length > 0.0)
            conclude(result, result->verdict,
                     fmin(norms->first.step, (double)result->first_bad_step));
    } else if (found.collapsed) {
        conclude(result, HALFSTEP_VERDICT_COLLAPSE, first_collapsed_step(state));
        cite(result, state->last_good.tag);
    } else if (found.nan_loss) {
        conclude(result, HALFSTEP_VERDICT_NAN_LOSS, first_nan_step(state));
        cite(result, state->fast.loss.before.tag);
    } else if (found.low_scale) {
        conclude(result, HALFSTEP_VERDICT_LOW_SCALE, low->first.step);
        say(result, "The %s has been below 1", scale_name(state));
        if (state->has_steps)
            say(result, " since step %.0f", low->first.step);
        say(result, ", and is now %g. ", state->scale);
        cite(result, low->first.tag);
        cite(result, state->last_good.tag);
    } else if (found.skipping) {
        describe_share(result, HALFSTEP_VERDICT_SKIPPING, found.share);
    } else {
        describe_doubt(result, state, &found);
    }
    if (found.collapsed)
        describe_collapse(result, state);
    else if (found.nan_loss)
        describe_nan_loss(result, state);
    result->advice = halfstep_advice(result->verdict, state, &found);
}

halfstep_diagnosis halfstep_run_diagnose(const run *state, course *whole)
{
    halfstep_diagnosis result = {.verdict = HALFSTEP_VERDICT_HEALTHY, .first_bad_step = -1};
    describe(&result, state, whole);
    size_t length = strlen(result.evidence);
    if (length > 0)
        result.evidence[length - 1] = '\0'; /* the space after the last sentence */
    result.name = names[result.verdict];
    return result;
}

size_t halfstep_run_tags(const run *state, uint64_t *tags)
{
    halfstep_diagnosis held = {.tag_count = 0};
    const blowup *watches[] = {&state->fast, &state->slow};
    for (size_t i = 0; i < 2; i++) {
        cite_rise(&held, &watches[i]->norm, i == 0);
        cite_rise(&held, &watches[i]->loss, i == 0);
    }
    cite(&held, state->fast.norm_onset.tag);
    cite(&held, state->loss_block.sum.tag);
    cite(&held, state->norm_block.sum.tag);
    cite(&held, state->last_good.tag);
    cite(&held, state->gave_up_tag);
    cite_streak(&held, &state->skips);
    cite_streak(&held, &state->nan_losses);
    cite(&held, state->nan_norms.first.tag);
    cite(&held, state->low_scales.first.tag);
    cite(&held, state->share.first.tag);
    cite(&held, state->left_best.tag); /* the 23rd at most */
    memcpy(tags, held.tags, held.tag_count * sizeof *tags);
    return held.tag_count;
}
