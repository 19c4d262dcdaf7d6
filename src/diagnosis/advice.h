/* What to do about a verdict, leaving out what does not apply to the run. */
#ifndef HALFSTEP_DIAGNOSIS_ADVICE_H
#define HALFSTEP_DIAGNOSIS_ADVICE_H

#include "diagnosis/symptoms.h"

/* A static string. */
const char *halfstep_advice(halfstep_verdict verdict, const run *state, const symptoms *found);

#endif
