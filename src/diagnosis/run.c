#include "diagnosis/run.h"

#include <math.h>

#include "diagnosis/record.h"

enum {
    FIRST_STEPS = 250,     /* in which the loss has no level yet */
    CALIBRATION_STEPS = 64 /* in which a scaler may still be coming down from the top */
};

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

static void watch_for_relapse(run *state, point loss)
{
    const trend *series = &state->fast.loss;
    if (series->level < state->best_loss || state->loss_noise.count <= 3) {
        state->best_loss = series->level;
        state->best_bound = run_loss_bound(state);
    }
    if (loss.value <= 1.25 * state->best_loss)
        state->left_best = (point){0};
    else if (state->left_best.value == 0.0)
        state->left_best = loss;
}

/* A skipped step has a loss like any other, but its norm may be an earlier step's. */
static void watch_for_blowup(run *state, const halfstep_record *record, bool applied)
{
    bool has_loss = loss_is_ordinary(record);
    bool has_norm = applied && norm_is_ordinary(record);
    point loss = {state->step, record->loss, record->tag};
    point norm = {state->step, has_norm ? log(record->grad_norm) : 0.0, record->tag};
    /* The swings of a blow-up are not the noise that it is measured against. */
    if (has_loss && !halfstep_blowup_of_loss(&state->fast, run_loss_bound(state)))
        halfstep_noise_add(&state->loss_noise, loss.value);
    if (has_norm && !halfstep_blowup_of_norm(&state->fast, run_norm_strictness(state)))
        halfstep_noise_add(&state->norm_noise, record->grad_norm);
    if (has_loss || has_norm)
        halfstep_blowup_add(&state->fast, has_loss ? &loss : NULL, has_norm ? &norm : NULL,
                            run_loss_bound(state));
    if (state->fast.loss.high == 0)
        state->rose_suddenly = 0;
    else if (state->fast.loss.high <= SUDDEN_RECORDS)
        state->rose_suddenly |= halfstep_blowup_of_loss(&state->fast, run_loss_bound(state));
    if (has_loss)
        watch_for_relapse(state, loss);

    has_loss = has_loss && fill_block(&state->loss_block, loss, &loss);
    has_norm = has_norm && fill_block(&state->norm_block, norm, &norm);
    if (has_loss || has_norm)
        halfstep_blowup_add(&state->slow, has_loss ? &loss : NULL, has_norm ? &norm : NULL,
                            SLOW_BOUND);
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

/* The skips are among the steps from `first_step` on. Call it before they join the streak. */
static void count_skips(run *state, double count, double first_step, uint64_t tag)
{
    double at_startup = state->calibrated ? 0.0 : fmin(count, CALIBRATION_STEPS);
    state->total_skips += count;
    state->startup_skips += at_startup;
    bool descending = !state->calibrated || (state->has_steps && state->step <= CALIBRATION_STEPS);
    bool calibrating = state->has_scaler && state->scale > 1.0 && descending;
    double later = calibrating || count > 1.0 ? count - at_startup : count;
    if (later > 0.0) {
        /* A counter does not show its bursts, but a scaler could not bear many more in a row. */
        double bursts = (state->skips.length == 0.0) + floor(later / 8.0);
        /* Skips at start-up prove nothing, but are where it began if they never stop. */
        if (calibrating && state->calibrated)
            bursts = 0.0;
        halfstep_skip_share_add_skips(&state->share, later, bursts, (point){first_step, 0.0, tag});
    }
}

static void note_skips(run *state, double count, double first_step, uint64_t tag)
{
    if (state->skips.length == 0.0)
        state->loss_at_skips = state->fast.loss.level;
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
        halfstep_skip_share_add_steps(&state->share, advance - count);
        state->nan_losses.length = state->nan_norms.length = 0.0;
    }
    if (halvings < 0.0) {
        /* Only clean steps raise the scale, or else the run was started again. */
        state->skips.length = 0.0;
        if (halvings <= -4.0)
            state->calibrated = 0;
        else if (state->has_steps)
            state->calibrated = 1;
        else
            note_applied(state, state->step, record->tag);
        /* With no steps to count, growth stands for the many clean ones that it takes. */
        if (!state->has_steps)
            state->share = (skip_share){.level = 0.0};
    }
    double first = has(record, HALFSTEP_HAS_STEP) ? fmax(0.0, state->step - count + 1.0)
                                                  : state->last_good.step + 1.0;
    count_skips(state, count, first, record->tag);
    note_skips(state, count, first, record->tag);
}

/* A record that says that some or all of its steps were applied. */
static void add_applied(run *state, const halfstep_record *record)
{
    double skipped = (double)record->skipped;
    state->skips.length = 0.0; /* an update parts these skips from the earlier ones */
    count_skips(state, skipped, state->last_good.step + 1.0, record->tag);
    /* With no norm to show for it, the last step was among the skipped. In a log that has no norms,
     * a loss shows as much. */
    bool has_norms = state->fast.norm.count > 0 || has(record, HALFSTEP_HAS_GRAD_NORM);
    bool ends_well = has_norms ? norm_is_finite(record) : loss_is_ordinary(record);
    double trailing = ends_well || !state->has_scaler ? 0.0 : skipped;
    note_applied(state, state->step - trailing, record->tag);
    if (trailing > 0.0)
        note_skips(state, trailing, state->last_good.step + 1.0, record->tag);
}

/* An excerpt that opens in trouble shows no good step, and says nothing of those before it. */
static double first_bad_step(const run *state, double interval)
{
    const streak *trouble = state->nan_norms.length > 0.0 ? &state->nan_norms : &state->nan_losses;
    const bool opens_badly = !state->calibrated && trouble->length > 0.0;
    return fmax(state->last_good.step, opens_badly ? trouble->first.step - interval : 0.0) + 1.0;
}

/* A record that does not say whether it was skipped. Returns whether any step was applied. Its
 * `advance` is in steps, and each moved the log's count by `unit`. */
static bool add_unknown(run *state, const halfstep_record *record, double advance, double unit,
                        double halvings)
{
    double known = state->unplaced_skips;
    double inferred = 0.0;
    if (known == 0.0 && !norm_is_finite(record)) {
        inferred = fmax(0.0, fmin(halvings, advance));
        count_skips(state, inferred, first_bad_step(state, advance), record->tag);
    }
    /* A scale cannot show more skips once it is printed as 0, or has fallen to a floor of 1. Not
     * every scaler has that floor, and a loss that falls shows that steps are applied there. */
    bool learns = state->fast.loss.level < 0.8 * state->loss_at_skips;
    bool at_floor =
        state->scale == 1.0 && state->calibrated && !learns && has(record, HALFSTEP_HAS_LOSS_SCALE);
    bool is_hidden = (state->scale == 0.0 || at_floor) && !norm_is_finite(record);
    bool still_falling = (known + inferred >= 3.0 || is_hidden) && run_hit_bottom(state);
    bool applied = advance > known + inferred && !still_falling && !loss_is_nan(record) &&
                   !norm_is_nonfinite(record);
    if (applied)
        note_applied(state, state->step - unit * (known + inferred), record->tag);
    else if (advance > known + inferred && state->low_scales.length == 0.0)
        note_low_scale(state, record->tag);
    if (inferred > 0.0)
        note_skips(state, inferred, first_bad_step(state, advance), record->tag);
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
        if (state->nan_norms.length == 0.0)
            state->loss_at_nan_norms =
                state->fast.loss.count > 0 ? state->fast.loss.level : record->loss;
        lengthen(&state->nan_norms, 1.0, here, here);
        state->total_nan_norms++;
    } else if (norm_is_finite(record)) {
        state->nan_norms.length = 0.0;
    }
}

/* A record that counts no skips is a sample of its steps: if it is not finite, so are about as
 * many of the others. One step after another, such records give the share itself. */
static void sample_share(run *state, const halfstep_record *record, double steps)
{
    bool spoiled = loss_is_nan(record) || norm_is_nonfinite(record);
    if (!has(record, HALFSTEP_HAS_SKIPPED) && !state->has_scaler && state->total_skips == 0.0) {
        bool follows = state->nan_losses.length > 0.0 || state->nan_norms.length > 0.0;
        if (spoiled && state->calibrated)
            halfstep_skip_share_add_skips(&state->share, 1.0, !follows,
                                          (point){state->step, 1.0, record->tag});
        steps = has(record, HALFSTEP_HAS_LOSS | HALFSTEP_HAS_GRAD_NORM);
    }
    halfstep_skip_share_add_steps(&state->share, steps);
}

void halfstep_run_add(run *state, const halfstep_record *record)
{
    double span = span_of(record);
    bool told = has(record, HALFSTEP_HAS_SKIPPED);
    bool skipped = is_all_skipped(record);
    bool measured = has(record, HALFSTEP_HAS_LOSS | HALFSTEP_HAS_GRAD_NORM);
    bool numbered = has(record, HALFSTEP_HAS_STEP);
    double step = step_after(state->step, record);
    double advance = step - state->step;
    state->step = step;
    state->records++;
    state->settled |= step > FIRST_STEPS || span > FIRST_STEPS;
    /* An excerpt's first step number says nothing of the steps that its earlier lines cover. */
    bool unanchored = numbered && !state->has_steps && state->unplaced_skips > 0.0 && step > 1000.0;
    state->has_steps |= numbered;
    if (unanchored) {
        state->skips.first.step = state->share.first.step = step - state->unplaced_skips;
        advance = state->has_scaler ? advance : 1.0;
    }
    /* Where the count is of epochs or lines, only the span says how many steps went by. */
    const double unit = !told && advance > 0.0 && advance < span ? advance / span : 1.0;
    advance = unit < 1.0 ? span : advance;

    const double scale_before = state->scale;
    double halvings = note_scale(state, record);
    /* That span is only a guess, so a fall to 0 counts as no more than one to below 1. */
    if (unit < 1.0 && isinf(halvings) && halvings > 0.0)
        halvings = fmax(1.0, floor(log2(scale_before)) + 1.0);
    bool applied = !skipped;
    if (skipped)
        add_skipped(state, record, advance, halvings);
    else if (told)
        add_applied(state, record);
    else
        applied = add_unknown(state, record, advance, unit, halvings);
    if (numbered || is_counted(record)) {
        /* A step's own line may come just after the next one's skip, so a little carries over. */
        state->unplaced_skips = told ? 0.0 : fmax(0.0, fmin(2.0, state->unplaced_skips - advance));
    }

    if (skipped)
        halfstep_skip_share_add_steps(&state->share, numbered ? (double)record->skipped : 0.0);
    else
        sample_share(state, record, unanchored ? 1.0 : fmax(advance, 0.0));
    note_nonfinite(state, record, applied);
    if (measured && !loss_is_nan(record))
        watch_for_blowup(state, record, applied);
    if (has(record, HALFSTEP_GAVE_UP) && !state->gave_up) {
        state->gave_up = 1;
        state->gave_up_tag = record->tag;
    }
}
