/* How a run that has ended stands, judged with all its losses and norms at hand.
 *
 * A live run is innocent until a blow-up is proved, as its next steps will tell. A log has no next
 * steps, so it is healthy only if its ending is finite, moves, and is no worse than what came
 * before, within their own noise. */
#ifndef HALFSTEP_DIAGNOSIS_ENDING_H
#define HALFSTEP_DIAGNOSIS_ENDING_H

#include "diagnosis/course.h"

typedef enum lapse_kind {
    LAPSE_NONE,
    LAPSE_RISE,    /* the last values are above an earlier level */
    LAPSE_OUTLIER, /* a spike or a NaN, with too few ordinary values after it */
    LAPSE_STUCK,   /* one value, again and again */
    LAPSE_EXTREME  /* no level to compare with, but one that a run seldom has */
} lapse_kind;

typedef struct lapse {
    lapse_kind kind;
    point before, first, peak;
    double now;
} lapse;

typedef struct ending {
    lapse loss, norm;
    bool has_diverged;
} ending;

/* Less proves a blow-up if the run then `failed` outright. */
ending halfstep_course_ending(course *past, bool failed);

#endif
