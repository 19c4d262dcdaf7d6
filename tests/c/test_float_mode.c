/* The calls around a step ignore and keep the caller's floating-point mode, as the step does. */
#include "support/harness.h"
#include "support/hostile_mode.h"

TEST(test_transfers_do_not_trap)
{
    model *m = uniform_model(MASTERED_FP16, 1, 1, 1);
    float value = 0.1F;
    IN_HOSTILE_MODE(
        halfstep_cast(context, m->tensors->weight, HALFSTEP_FP16, &value, HALFSTEP_FP32, 1));
    assert_int_equal(load_bits(m->tensors->weight, HALFSTEP_FP16, 0), encode(HALFSTEP_FP16, 0.1));
    IN_HOSTILE_MODE(halfstep_write(context, m->tensors, HALFSTEP_WEIGHT, &value));
    value = 0;
    IN_HOSTILE_MODE(halfstep_read(context, m->tensors, HALFSTEP_WEIGHT, &value));
    assert_exactly(value, 0.1F);
    model_destroy(m);
}

TEST(test_the_loss_factor_and_the_search_for_a_fault_round_to_nearest)
{
    double factor = 0;
    IN_HOSTILE_MODE(factor = halfstep_loss_factor(NULL, 3));
    assert_exactly(factor, 1.0 / 3);

    const halfstep_report report = {
        .outcome = HALFSTEP_SKIPPED_NONFINITE, .grad_factor = 1, .loss_scale = 3};
    const halfstep_tensor_report tensor = {.largest_grad = NAN};
    int at_fault = 0;
    IN_HOSTILE_MODE(at_fault = halfstep_at_fault(&report, &tensor));
    assert_true(at_fault);
}

TEST(test_a_history_takes_nan_without_trapping)
{
    halfstep_history usual = {0}, hostile = {0};
    for (int step = 1; step <= 30; step++) {
        const double loss = step < 20 ? 1.0 / step : NAN;
        const halfstep_report report = {.outcome = HALFSTEP_APPLIED,
                                        .grad_norm = loss,
                                        .grad_factor = 0.3,
                                        .loss_scale = 1,
                                        .next_loss_scale = 1,
                                        .attempt = step};
        halfstep_history_add_report(&usual, &report, &loss, NULL);
        IN_HOSTILE_MODE(halfstep_history_add_report(&hostile, &report, &loss, NULL));
    }
    assert_memory_equal(&hostile, &usual, sizeof usual);
    halfstep_diagnosis diagnosis;
    IN_HOSTILE_MODE(diagnosis = halfstep_diagnose(&hostile));
    assert_string_equal(diagnosis.name, "nan-loss");

    uint64_t tags[HALFSTEP_MAX_TAGS];
    size_t count = 0;
    memset(&hostile, 0xFF, sizeof hostile); /* every number is NaN, and every tag the same */
    IN_HOSTILE_MODE(count = halfstep_history_tags(&hostile, tags));
    assert_int_equal(count, 1);
}

TEST(test_tfixup_gives_the_same_bits)
{
    const halfstep_tfixup matrix = {sizeof matrix, HALFSTEP_ROLE_MLP, HALFSTEP_DECODER, 5, 7, 9};
    float usual[63], hostile[63];
    double gain = 0;
    assert_ok(halfstep_tfixup_fill(&matrix, 1, usual, 63, NULL));
    IN_HOSTILE_MODE(halfstep_tfixup_fill(&matrix, 1, hostile, 63, NULL));
    assert_memory_equal(hostile, usual, sizeof usual);
    IN_HOSTILE_MODE(gain = halfstep_tfixup_gain(&matrix));
    assert_exactly(gain, halfstep_tfixup_gain(&matrix));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_transfers_do_not_trap),
        cmocka_unit_test(test_the_loss_factor_and_the_search_for_a_fault_round_to_nearest),
        cmocka_unit_test(test_a_history_takes_nan_without_trapping),
        cmocka_unit_test(test_tfixup_gives_the_same_bits),
    };
    return run_on_every_target(tests, COUNT_OF(tests));
}
