/* What a halfstep_history holds. Any bytes are safe to read as this: it has no pointer, no
 * unchecked index and no signed counter. Steps are doubles, which are exact up to 2^53. */
#ifndef HALFSTEP_DIAGNOSIS_RUN_H
#define HALFSTEP_DIAGNOSIS_RUN_H

#include "diagnosis/blowup.h"
#include "halfstep.h"

#define LARGEST_STEP (INT64_C(1) << 53)

/* Records that have something in common, up to the latest; none if length is 0. */
typedef struct streak {
    double length;
    point first, last;
} streak;

enum { BLOCK_RECORDS = 32 };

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
} run;

_Static_assert(sizeof(run) <= sizeof(halfstep_history), "the history's size is fixed");

/* Folds in a record that has been checked. */
void halfstep_run_add(run *state, const halfstep_record *record);

/* Skips in a row have brought the scale to 1 or below. */
static inline bool run_hit_bottom(const run *state)
{
    bool came_from_above = state->skips.first.value > 1.0;
    return state->has_scaler && state->scale <= 1.0 &&
           state->skips.length >= (came_from_above ? 3.0 : 5.0);
}

#endif
