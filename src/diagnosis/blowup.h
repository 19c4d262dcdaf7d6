/* Tells a blow-up of the loss or the gradient norm from their ordinary ups and downs. */
#ifndef HALFSTEP_DIAGNOSIS_BLOWUP_H
#define HALFSTEP_DIAGNOSIS_BLOWUP_H

#include "diagnosis/trend.h"

typedef struct blowup {
    trend loss;
    trend norm;              /* of its logarithm */
    uint64_t loss_is_signed; /* it has been negative, so its ratios mean little */
    uint64_t norm_leapt;     /* during the loss's rise */
    point norm_onset;        /* where it did */
    double loss_at_onset;    /* the loss's level when the norm's rise began */
} blowup;

/* Either may be NULL. */
void halfstep_blowup_add(blowup *watch, const point *loss, const point *log_norm);

/* `strictness` is 1, or more to ask for a larger rise. */
bool halfstep_blowup_of_loss(const blowup *watch, double strictness);
bool halfstep_blowup_of_norm(const blowup *watch, double strictness);

/* Less is enough where the run then failed outright. */
bool halfstep_blowup_begun(const blowup *watch);

#endif
