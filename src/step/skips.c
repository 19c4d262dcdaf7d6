#include "step/skips.h"

#include "cpu/float_mode.h"
#include "kernel/decide.h"

int halfstep_at_fault(const halfstep_report *report, const halfstep_tensor_report *tensor)
{
    if (!report || !tensor || report->outcome == HALFSTEP_APPLIED)
        return 0;
    const fenv_t callers = enter_default_float_mode();
    const volatile int at_fault = tensor->largest_grad != 0 &&
                                  judge_gradient(report, tensor->largest_grad) == report->outcome;
    restore_float_mode(&callers);
    return at_fault;
}

halfstep_status halfstep_explain_skip(halfstep_context *context, const request *r)
{
    const halfstep_report *report = r->report;
    const char *reason = "is NaN or infinite";
    if (report->outcome == HALFSTEP_SKIPPED_UNSCALING)
        reason = "is beyond fp32 once unscaled";
    else if (report->outcome == HALFSTEP_SKIPPED_TOO_LARGE)
        reason = "is too large for a moment to hold (set max_grad_norm)";

    char label[TENSOR_LABEL_SIZE] = "";
    for (size_t i = 0; (r->phases & PHASE_SCAN) != 0 && i < r->work.tensor_count && !label[0]; i++)
        if (halfstep_at_fault(report, &r->tensor_reports[i])) {
            const origin where = origin_of(context, i);
            halfstep_label_tensor(label, &where);
        }
    const char *subject = label[0] ? ": the gradient" : "a gradient";

    if (!report->collapsed) {
        if (r->phases & PHASE_UPDATE)
            (void)halfstep_refuse(context->message, "%s%s %s, so the step was skipped.", label,
                                  subject, reason);
        return HALFSTEP_OK;
    }
    (void)halfstep_refuse(
        context->message,
        "%s%s %s. That is %lld skipped steps in a row, now at loss scale %g. The weights are those "
        "of the last applied step; check the forward pass, or resume earlier with a lower lr.",
        label, subject, reason, (long long)report->consecutive_skips, report->loss_scale);
    return HALFSTEP_COLLAPSED;
}
