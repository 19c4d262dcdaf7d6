#include "diagnosis/advice.h"

#define RESUME "Resume from before the first bad step with a quarter of the learning rate."
#define NO_SCALE_CURES                                                                             \
    "No loss scale can cure an overflow in the forward pass or an exploded gradient. "
#define IF_A_SUM "If the loss is a sum, divide it by the sample size before backward."
#define BAD_BATCH "a bad batch or an invalid operation (a log of 0, a fully masked row)"
#define IF_IT_RECURS "If that step fails again, check its batch."

static const char *for_collapse(const run *state)
{
    if (!state->calibrated && !state->settled)
        return "No step is shown to have been applied. If these are the run's first steps, the "
               "learning rate is not the cause: the model or the loss overflows as it "
               "is. " IF_A_SUM;
    if (run_scale_sank(state))
        return "Some batches overflow at any scale, and each halves it. Look for " BAD_BATCH
               " in the skipped steps, and resume from before the first bad step.";
    if (!state->has_scaler)
        return "The gradients are not finite, so the weights no longer change. " RESUME
               " " IF_IT_RECURS;
    return NO_SCALE_CURES RESUME " " IF_IT_RECURS " " IF_A_SUM;
}

static const char *for_nan_loss(const run *state)
{
    bool measured = state->fast.loss.count > 0 || state->fast.norm.count > 0;
    bool followed_a_step =
        state->calibrated && state->last_good.step < state->nan_losses.first.step;
    if (!measured && !followed_a_step)
        return "The loss is NaN from the first record. If the run began there, check the initial "
               "weights, and look for " BAD_BATCH " in the first forward pass.";
    return "Look for " BAD_BATCH " at the first bad step, and resume from before it: later "
           "weights may be NaN.";
}

static const char *for_skipping(const run *state)
{
    return state->has_scaler
               ? "Each skip wastes a batch. If the scale grows back between skips, lengthen "
                 "its growth interval. If not, look for " BAD_BATCH " in the skipped steps."
               : "These batches teach the model nothing. Look for " BAD_BATCH
                 " in the steps that are cited.";
}

static const char *for_doubt(const run *state, const symptoms *found)
{
    if (found->doubt == DOUBT_SHARE)
        return for_skipping(state);
    if (found->doubt == DOUBT_NONE && found->ended.loss.kind == LAPSE_RISE)
        return "Keep a checkpoint from before the rise. If no change of data or objective explains "
               "it, and the loss does not come back, resume from there with a quarter of the "
               "learning rate.";
    return "Judge a longer stretch of the run, with the steps before and after these. Until then, "
           "keep any checkpoint from before them.";
}

const char *halfstep_advice(halfstep_verdict verdict, const run *state, const symptoms *found)
{
    switch (verdict) {
    case HALFSTEP_VERDICT_DIVERGED:
        return "The updates are too large, and any overflows are a symptom. " RESUME
               " A wider format will not stop it.";
    case HALFSTEP_VERDICT_COLLAPSE:
        return for_collapse(state);
    case HALFSTEP_VERDICT_LOW_SCALE:
        return "Gradients overflow even unscaled. " IF_A_SUM
               " Otherwise use bf16. If the scale keeps falling, look for " BAD_BATCH
               " in the skipped steps.";
    case HALFSTEP_VERDICT_NAN_LOSS:
        return for_nan_loss(state);
    case HALFSTEP_VERDICT_SKIPPING:
        return for_skipping(state);
    case HALFSTEP_VERDICT_UNCLEAR:
        return for_doubt(state, found);
    case HALFSTEP_VERDICT_HEALTHY:
        break;
    }
    return state->has_scaler && state->total_skips > 0.0
               ? "Nothing to fix. Skips at start-up find the loss scale, and an occasional one "
                 "later keeps it as high as it can be."
               : "Nothing to fix.";
}
