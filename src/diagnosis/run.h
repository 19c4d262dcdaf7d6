/* What a halfstep_history holds. Any bytes are safe to read as this: it has no pointer, no
 * unchecked index and no signed counter. Steps are doubles, which are exact up to 2^53. */
#ifndef HALFSTEP_DIAGNOSIS_RUN_H
#define HALFSTEP_DIAGNOSIS_RUN_H

#include <math.h>

#include "diagnosis/blowup.h"
#include "diagnosis/noise.h"
#include "diagnosis/skip_share.h"
#include "halfstep.h"

#define LARGEST_STEP (INT64_C(1) << 53)
#define VANISHED_SCALE 1e-12

/* Records that have something in common, up to the latest; none if length is 0. */
typedef struct streak {
    double length;
    point first, last;
} streak;

enum { BLOCK_RECORDS = 32, SUDDEN_RECORDS = 6 };

/* Block means are steadier than records, but span enough of a run for honest drift. */
#define SLOW_BOUND 18.0

/* A sum on its way to the mean of a block of records. */
typedef struct block {
    uint64_t count;
    point sum; /* with the step and tag of the block's first record */
} block;

/* Checkpoints hold these bytes, so add fields only at the end. */
typedef struct __attribute__((may_alias)) run {
    uint64_t records;
    double step;           /* the latest known */
    double unplaced_skips; /* skips that no later step number has accounted for yet */
    uint64_t calibrated;   /* a step has been applied since the scale started from the top */
    uint64_t has_scaler;   /* the scale has been seen to react, or to differ from 1 */
    uint64_t has_scale;    /* `scale` is set */
    double scale;          /* the latest, times its sample size */
    point last_good;       /* its value is unused */
    double total_skips, startup_skips, total_nan_norms;
    uint64_t gave_up, gave_up_tag;

    streak skips;      /* counts steps; the values are scales */
    streak nan_losses; /* these three count records; here the value is 1 if a loss was given */
    streak nan_norms;
    streak low_scales;

    /* A slow blow-up drags the level along with it, but stands out in the means of blocks. */
    blowup fast, slow;
    block loss_block, norm_block;
    uint64_t has_sample_size; /* the latest was deferred, and not 1 */

    uint64_t has_steps; /* a record has had a step number */
    uint64_t settled;   /* the run is past its first steps */
    noise loss_noise, norm_noise;
    uint64_t rose_suddenly; /* the loss blew up within the first records of its present rise */
    skip_share share;
    double loss_at_nan_norms; /* the loss's level when that streak began */
    /* The loss's lowest level, the bound of its noise there, and where it then left that level. */
    double best_loss, best_bound;
    point left_best;
    double loss_at_skips; /* the loss's level when the streak of skips began */
} run;

_Static_assert(sizeof(run) <= sizeof(halfstep_history), "the history's size is fixed");

/* Folds in a record that has been checked. */
void halfstep_run_add(run *state, const halfstep_record *record);

static inline double run_loss_bound(const run *state)
{
    const trend *loss = &state->fast.loss;
    bool has_fallen = loss->count >= 8 && loss->start > 1.3 * loss->level;
    bool unsettled = !state->settled && !has_fallen;
    bool sudden = loss->high <= SUDDEN_RECORDS || state->rose_suddenly;
    double bound = halfstep_noise_bound(&state->loss_noise, loss->level, unsettled, sudden);
    /* A loss that has blown up has not recovered when it first dips below the bound. */
    return state->rose_suddenly ? 0.5 * bound : bound;
}

/* How many times more than a smooth norm this one must rise by. */
static inline double run_norm_strictness(const run *state)
{
    return exp(fmin(6.0 * state->norm_noise.roughness, 3.0)) * (state->settled ? 1.0 : 2.0);
}

/* Scattered skips, and no long run of them, have sunk the scale until the gradients round to 0. */
static inline bool run_scale_sank(const run *state)
{
    return state->scale < VANISHED_SCALE &&
           state->skips.length < fmin(state->low_scales.length, 5.0);
}

/* Skips in a row have brought the scale to 1 or below. */
static inline bool run_hit_bottom(const run *state)
{
    /* A run that has been going on below 1 may need a few more halvings. */
    bool searching = state->calibrated && state->skips.first.value <= 1.0 && state->scale < 1.0;
    /* In an excerpt, a scale far below 1 tells of the skips that are not shown. */
    bool fallen = state->scale < (state->calibrated ? VANISHED_SCALE : 0.01);
    return state->has_scaler && state->scale <= 1.0 &&
           state->skips.length >= (fallen      ? 1.0
                                   : searching ? 5.0
                                               : 3.0);
}

#endif
