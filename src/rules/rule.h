/* What a rule is made of. A rule called NAME is one header that defines:
 *
 *     NAME_traits()                    its options, defaults and number of moments
 *     NAME_coefficients                what is the same for all of a tensor's elements
 *     NAME_prepare(settings, step)     those, computed in double and rounded once
 *     NAME_apply(coefficients, e, g)   the update itself
 *
 * Weight decay, maximizing, range checks and storage are done around it, in kernel/update.h. */
#ifndef HALFSTEP_RULES_RULE_H
#define HALFSTEP_RULES_RULE_H

#include <float.h>
#include <math.h>

#include "lanes/lanes.h"
#include "rules/settings.h"

typedef struct rule_traits {
    uint64_t options;    /* that it takes, beside those of every rule */
    int moments;         /* without amsgrad */
    bool needs_momentum; /* it has no moment if momentum is 0 */
    uint64_t default_options;
    double lr, beta1, beta2, eps;
} rule_traits;

typedef struct element {
    lanes weight;
    lanes mean;
    lanes variance;
    lanes max_variance;
    bool amsgrad;
    bool tentative; /* a result that is not finite will be computed again, so skip the guards */
} element;

/* Finite, so that a zero times a coefficient stays zero. */
KERNEL float coefficient(double value)
{
    if (value > FLT_MAX)
        return FLT_MAX;
    return value < -FLT_MAX ? -FLT_MAX : (float)value;
}

/* A rule is handed kept * weight, and grad + coupled * weight. */
typedef struct decay_factors {
    float kept, coupled;
} decay_factors;

KERNEL decay_factors decay_of(const rule_settings *s)
{
    const bool decoupled = (s->options & HALFSTEP_DECOUPLED_DECAY) != 0;
    const double shrink = (s->options & HALFSTEP_FIXED_DECAY) != 0 ? 1 : s->lr;
    const decay_factors decay = {decoupled ? coefficient(1 - shrink * s->weight_decay) : 1,
                                 decoupled ? 0 : coefficient(s->weight_decay)};
    return decay;
}

/* By repeated squaring, since pow differs between targets. */
KERNEL double power(double base, int64_t exponent)
{
    double result = 1;
    for (; exponent > 0; exponent /= 2) {
        if (exponent % 2 != 0)
            result *= base;
        base *= base;
    }
    return result;
}

/* The move that Adam and its relatives share: step_size * mean / (root * root_factor + eps). */
typedef struct adaptive_move {
    float step_size, root_factor, eps;
} adaptive_move;

KERNEL adaptive_move adaptive(double step_size, double root_factor, double eps)
{
    const adaptive_move move = {coefficient(step_size), coefficient(root_factor), coefficient(eps)};
    return move;
}

KERNEL adaptive_move plain_momentum(double step_size)
{
    return adaptive(step_size, 0, 1);
}

KERNEL element move_adaptively(const adaptive_move *c, element e)
{
    if (e.amsgrad)
        e.max_variance =
            lanes_from_bits(words_max(lanes_bits(e.max_variance), lanes_bits(e.variance)));
    const lanes spread =
        lanes_sqrt(e.amsgrad ? e.max_variance : e.variance) * c->root_factor + c->eps;
    const lanes move = c->step_size * e.mean / spread;
    e.weight = e.weight - (e.tentative ? move : lanes_where_nonzero(spread, move));
    return e;
}

#endif
