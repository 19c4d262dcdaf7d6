/* Judges a run's state. */
#ifndef HALFSTEP_DIAGNOSIS_SYMPTOMS_H
#define HALFSTEP_DIAGNOSIS_SYMPTOMS_H

#include "diagnosis/run.h"

/* Several may hold at once. */
typedef struct symptoms {
    const blowup *blown_up; /* the watch that saw it, or NULL */
    bool collapsed, nan_loss, low_scale;
} symptoms;

symptoms halfstep_symptoms(const run *state);

#endif
