/* All the losses and norms of a run that has ended. */
#ifndef HALFSTEP_DIAGNOSIS_COURSE_H
#define HALFSTEP_DIAGNOSIS_COURSE_H

#include "diagnosis/curve.h"
#include "diagnosis/skip_share.h"
#include "halfstep.h"

enum { ENDING_LOSSES = 12 };

typedef struct course {
    curve losses, norms; /* those that are finite and not 0 */
    /* The latest losses of any value, in a ring. */
    point last[ENDING_LOSSES];
    size_t loss_count;
    double step;
    /* A scale grows back between two records, and so hides most of the skips that a log does not
     * count. Its records are then a sample of the steps. */
    bool counts_skips, has_updated, was_spoiled;
    skip_share sample;
} course;

/* Adds a record that has been checked. Each curve must have room for it. */
void halfstep_course_add(course *past, const halfstep_record *record);

#endif
