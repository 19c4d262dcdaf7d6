/* Judges a run's state. */
#ifndef HALFSTEP_DIAGNOSIS_SYMPTOMS_H
#define HALFSTEP_DIAGNOSIS_SYMPTOMS_H

#include "diagnosis/ending.h"
#include "diagnosis/run.h"

/* Trouble at the end of a run that is too short or too slight for another verdict. */
typedef enum doubt {
    DOUBT_NONE,
    DOUBT_RELAPSE,
    DOUBT_NAN_LOSSES,
    DOUBT_NAN_NORMS,
    DOUBT_SKIPS,
    DOUBT_SHARE,
    DOUBT_LOW_SCALE
} doubt;

/* Several may hold at once. */
typedef struct symptoms {
    const blowup *blown_up; /* the watch that saw it, or NULL */
    bool relapsed; /* the loss stays far above its best, though neither watch saw it leap */
    bool collapsed, nan_loss, low_scale, skipping;
    doubt doubt;
    ending ended; /* in place of `blown_up` and `relapsed`, where the whole course is known */
    const skip_share *share; /* that `skipping` and DOUBT_SHARE rest on */
} symptoms;

/* `whole` is the course of a run that has ended, or NULL for a live one. */
symptoms halfstep_symptoms(const run *state, course *whole);

#endif
