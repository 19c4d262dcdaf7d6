#include "diagnosis/evidence.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "diagnosis/symptoms.h"

static const struct {
    const char *name, *advice;
} verdicts[] = {
    [HALFSTEP_VERDICT_HEALTHY] = {"healthy",
                                  "Nothing to fix. Skips at start-up find the loss scale, and an "
                                  "occasional one later keeps it as high as it can be."},
    [HALFSTEP_VERDICT_DIVERGED] = {"diverged",
                                   "The updates are too large, and any overflows are a symptom. "
                                   "Resume from before the first bad step with a quarter of the "
                                   "learning rate. A lower loss scale or bf16 will not stop it."},
    [HALFSTEP_VERDICT_COLLAPSE] = {"collapse",
                                   "No loss scale can cure an overflow in the forward pass or an "
                                   "exploded gradient. Resume from before the first bad step with "
                                   "a quarter of the learning rate. If the loss is a sum, divide "
                                   "it by the sample size before backward."},
    [HALFSTEP_VERDICT_LOW_SCALE] = {"low-scale",
                                    "Gradients reach the top of fp16's range even unscaled, and "
                                    "the scale may soon meet its floor. If the loss is a sum, "
                                    "divide it by the sample size before backward; otherwise use "
                                    "bf16."},
    [HALFSTEP_VERDICT_NAN_LOSS] = {"nan-loss",
                                   "Look for a bad batch or an invalid operation (a log of 0, a "
                                   "fully masked row) at the first bad step, and resume from "
                                   "before it: later weights may be NaN."},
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

static void cite_rise(halfstep_diagnosis *result, const trend *series)
{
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

static void describe_blowup(halfstep_diagnosis *result, const blowup *watch)
{
    const trend *norm = &watch->norm;
    const trend *loss = &watch->loss;
    double onset = loss->first.step;
    if (watch->norm_leapt) {
        onset = watch->norm_onset.step;
        cite(result, watch->norm_onset.tag);
    } else if (norm->high > 0 && (loss->high == 0 || norm->high >= 2)) {
        onset = norm->first.step;
    }
    conclude(result, HALFSTEP_VERDICT_DIVERGED, onset);
    if (norm->high > 0) {
        say(result, "The gradient norm rose from %.3g to %.3g by step %.0f. ",
            exp(norm->before.value), exp(norm->peak.value), norm->peak.step);
        cite_rise(result, norm);
    }
    if (loss->high > 0) {
        say(result, "The loss rose from %.3g to %.3g by step %.0f. ",
            norm->high > 0 && watch->loss_at_onset < loss->level ? watch->loss_at_onset
                                                                 : loss->level,
            loss->peak.value, loss->peak.step);
        if (norm->high == 0)
            cite_rise(result, loss);
    }
}

static const char *scale_name(const run *state)
{
    return state->has_sample_size ? "loss scale times sample size" : "loss scale";
}

static void describe_collapse(halfstep_diagnosis *result, const run *state)
{
    const streak *skips = &state->skips;
    if (skips->length > 0.0) {
        say(result, "%.0f %s skipped in a row", skips->length,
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

static void describe_nan_loss(halfstep_diagnosis *result, const streak *losses)
{
    say(result, "From step %.0f on, the loss is NaN, or absent or 0 beside a non-finite norm. ",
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
        say(result, "Skipped steps: %.0f at start-up and %.0f later. ", state->startup_skips,
            state->total_skips - state->startup_skips);
    }
    if (state->total_skips == 0.0 && state->total_nan_norms > 0.0) {
        say(result, "Non-finite norms, as on steps that fp16 skips: %.0f. ",
            state->total_nan_norms);
    }
    if (state->has_scaler)
        say(result, "The %s is now %g. ", scale_name(state), state->scale);
    if (state->skips.length >= 3.0) {
        say(result, "The last %.0f steps were skipped, too few to call a collapse. ",
            state->skips.length);
    } else if (state->fast.norm.high_in_a_row > 0) {
        say(result, "The last norm is over 3 times its usual level: watch it. ");
    }
}

static void describe(halfstep_diagnosis *result, const run *state)
{
    const symptoms found = halfstep_symptoms(state);
    const streak *low = &state->low_scales;
    if (found.blown_up) {
        describe_blowup(result, found.blown_up);
    } else if (found.collapsed) {
        conclude(result, HALFSTEP_VERDICT_COLLAPSE,
                 state->skips.length > 0.0 ? state->skips.first.step : state->last_good.step + 1.0);
        cite(result, state->last_good.tag);
    } else if (found.nan_loss) {
        conclude(result, HALFSTEP_VERDICT_NAN_LOSS, state->nan_losses.first.step);
        cite(result, state->fast.loss.before.tag);
    } else if (found.low_scale) {
        conclude(result, HALFSTEP_VERDICT_LOW_SCALE, low->first.step);
        say(result, "The %s has been below 1 since step %.0f, and is now %g. ", scale_name(state),
            low->first.step, state->scale);
        cite_streak(result, low);
    } else {
        describe_health(result, state);
    }
    if (found.collapsed)
        describe_collapse(result, state);
    else if (found.nan_loss)
        describe_nan_loss(result, &state->nan_losses);
}

halfstep_diagnosis halfstep_run_diagnose(const run *state)
{
    halfstep_diagnosis result = {.verdict = HALFSTEP_VERDICT_HEALTHY, .first_bad_step = -1};
    describe(&result, state);
    size_t length = strlen(result.evidence);
    if (length > 0)
        result.evidence[length - 1] = '\0'; /* the space after the last sentence */
    result.name = verdicts[result.verdict].name;
    result.advice = verdicts[result.verdict].advice;
    return result;
}

size_t halfstep_run_tags(const run *state, uint64_t *tags)
{
    halfstep_diagnosis held = {.tag_count = 0};
    const blowup *watches[] = {&state->fast, &state->slow};
    for (size_t i = 0; i < 2; i++) {
        cite_rise(&held, &watches[i]->norm);
        cite_rise(&held, &watches[i]->loss);
        cite(&held, watches[i]->norm_onset.tag);
    }
    cite(&held, state->loss_block.sum.tag);
    cite(&held, state->norm_block.sum.tag);
    cite(&held, state->last_good.tag);
    cite(&held, state->gave_up_tag);
    cite_streak(&held, &state->skips);
    cite_streak(&held, &state->nan_losses);
    cite(&held, state->nan_norms.first.tag);
    cite_streak(&held, &state->low_scales); /* ends at last_good, which leaves 24 at most */
    memcpy(tags, held.tags, held.tag_count * sizeof *tags);
    return held.tag_count;
}
