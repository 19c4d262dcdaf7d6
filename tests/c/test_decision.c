/* The decision and the loss scaler, which are the same code on every target. */
#include "support/harness.h"
#include "support/reference.h"

#include <float.h>

static halfstep_report decide(model *m, double norm, double largest)
{
    *m->totals = (halfstep_totals){norm * norm, largest, {0}};
    assert_ok(halfstep_decide(context, &m->job, m->totals, m->report));
    return *m->report;
}

static void decide_on(model *m, bool overflowed)
{
    decide(m, overflowed ? INFINITY : 1, overflowed ? INFINITY : 1);
}

static model *scaled_model(halfstep_scaler scaler)
{
    model *m = model_create(1);
    model_add_scaler(m, scaler);
    m->job.max_consecutive_skips = INT64_MAX;
    return m;
}

static double random_magnitude(int lowest, int highest, uint64_t *seed)
{
    float value;
    fill_random(&value, HALFSTEP_FP32, 1, lowest, highest, seed);
    return fabsf(value);
}

TEST(test_random_totals_are_decided_as_the_reference_does)
{
    uint64_t seed = 1;
    int seen[HALFSTEP_SKIPPED_TOO_LARGE + 1] = {0};
    for (int trial = 0; trial < 3000; trial++) {
        double scale = random_magnitude(-14, 20, &seed);
        model *m = scaled_model(halfstep_fixed_scaler((float)scale));
        m->job.grad_factor = random_magnitude(-12, 3, &seed) * (trial % 7 ? 1 : -1);
        m->job.max_grad_norm = trial % 2 ? random_magnitude(-4, 70, &seed) : 0;
        m->job.clip_eps = trial % 3 ? 1e-6 : 0;
        double largest = trial % 50 ? random_magnitude(-30, 127, &seed) : NAN;
        halfstep_report got = decide(m, largest * (1 + random_magnitude(-2, 4, &seed)), largest);
        halfstep_report want = reference_decide(&m->job, *m->totals, scale);

        assert_int_equal(got.outcome, want.outcome);
        assert_exactly(got.loss_scale, scale);
        assert_exactly(got.next_loss_scale, scale);
        assert_exactly(got.grad_factor, m->job.grad_factor);
        if (want.outcome != HALFSTEP_SKIPPED_NONFINITE)
            assert_relative(got.grad_norm, want.grad_norm, 1e-12);
        if (want.outcome == HALFSTEP_APPLIED) {
            assert_relative(got.clip_factor, want.clip_factor, 1e-12);
            assert_close(got.multiplier, want.multiplier, spacing(HALFSTEP_FP32, want.multiplier));
        }
        seen[want.outcome]++;
        model_destroy(m);
    }
    for (int outcome = HALFSTEP_APPLIED; outcome <= HALFSTEP_SKIPPED_TOO_LARGE; outcome++)
        assert_true(seen[outcome] > 0);
}

TEST(test_random_overflows_move_the_scale_as_the_reference_does)
{
    uint64_t seed = 2;
    for (int run = 0; run < 60; run++) {
        halfstep_scaler want = halfstep_dynamic_scaler(16);
        want.growth_interval = 1 + run % 5;
        want.hysteresis = 1 + run % 3;
        want.growth_factor = run % 4 ? 2 : 1.5;
        want.backoff_factor = run % 7 ? 0.5 : 0.3;
        want.min_scale = 0.75;
        want.max_scale = 1000;
        model *m = scaled_model(want);
        m->job.grad_factor = run % 2 ? 1 : 0.125;
        int64_t skipped = 0, in_a_row = 0;
        for (int attempt = 1; attempt <= 400; attempt++) {
            bool overflowed = random_below(&seed, 20) < (attempt / 100 % 2 ? 12 : 1);
            double scale = want.scale;
            bool at_floor = reference_advance_scaler(&want, overflowed, m->job.grad_factor);
            skipped += overflowed;
            in_a_row = overflowed ? in_a_row + 1 : 0;
            decide_on(m, overflowed);

            assert_exactly(m->report->loss_scale, scale);
            assert_exactly(m->report->next_loss_scale, want.scale);
            assert_exactly(m->job.scaler->scale, want.scale);
            assert_int_equal(m->job.scaler->clean_steps, want.clean_steps);
            assert_int_equal(m->report->at_floor != 0, at_floor);
            assert_int_equal(m->report->attempt, attempt);
            assert_int_equal(m->report->consecutive_skips, in_a_row);
            assert_int_equal(m->job.progress->skipped, skipped);
            assert_int_equal(m->job.progress->applied, attempt - skipped);
        }
        model_destroy(m);
    }
}

TEST(test_clean_steps_double_the_scale_every_2000_until_the_ceiling)
{
    model *m = scaled_model(halfstep_dynamic_scaler(0x1p22F));
    for (int step = 1; step <= 8000; step++) {
        decide_on(m, false);
        assert_exactly(m->job.scaler->scale, fmin(ldexp(1, 22 + step / 2000), 0x1p24));
    }
    model_destroy(m);
}

TEST(test_a_first_scale_outside_the_usual_bounds_widens_them)
{
    assert_exactly(halfstep_dynamic_scaler(0x1p32F).max_scale, 0x1p32);
    assert_exactly(halfstep_dynamic_scaler(0x1p-20F).min_scale, 0x1p-20);
}

TEST(test_the_scale_stays_positive_and_finite_under_any_deferred_factor)
{
    static const double factors[] = {0, 1e-300, 1e-40, 1e30};
    for (size_t i = 0; i < 2 * COUNT_OF(factors); i++) {
        model *m = scaled_model(halfstep_dynamic_scaler(65536));
        m->job.scaler->growth_interval = 1;
        m->job.grad_factor = factors[i / 2];
        for (int step = 0; step < 300; step++) {
            decide(m, i % 2 ? INFINITY : 0, i % 2 ? INFINITY : 0);
            assert_true(m->job.scaler->scale > 0 && m->job.scaler->scale <= FLT_MAX);
        }
        model_destroy(m);
    }
}

TEST(test_a_fixed_scaler_never_moves)
{
    model *m = scaled_model(halfstep_fixed_scaler(100));
    m->job.grad_factor = 1e-3;
    for (int step = 0; step < 2100; step++) {
        decide_on(m, step < 5);
        assert_exactly(m->job.scaler->scale, 100);
    }
    model_destroy(m);
}

TEST(test_a_held_scaler_advances_once_for_all_its_jobs)
{
    model *m = scaled_model(halfstep_dynamic_scaler(64));
    halfstep_scaler *scaler = m->job.scaler;
    scaler->growth_interval = 2;
    m->job.flags = HALFSTEP_HOLD_SCALER;
    /* Each round is three jobs, with one bit for each that overflows. */
    static const struct {
        unsigned overflows;
        float scale_after;
    } rounds[] = {{1, 32}, {4, 16}, {7, 8}, {0, 8}, {0, 16}, {0, 16}};
    for (size_t i = 0; i < COUNT_OF(rounds); i++) {
        float scale = scaler->scale;
        for (unsigned job = 0; job < 3; job++) {
            decide_on(m, rounds[i].overflows >> job & 1);
            assert_exactly(m->report->loss_scale, scale);
            assert_exactly(m->report->next_loss_scale, scale);
        }
        assert_ok(halfstep_advance_scaler(context, scaler, NULL));
        assert_ok(halfstep_advance_scaler(context, scaler, NULL));
        assert_exactly(scaler->scale, rounds[i].scale_after);
    }
    model_destroy(m);
}

TEST(test_gradients_are_unscaled_by_the_scale_that_produced_them)
{
    model *m = scaled_model(halfstep_dynamic_scaler(64));
    model_add_float(m, &m->job.loss_scale, 256);
    model_add_float(m, &m->job.device_grad_factor, 0.5F);
    m->job.grad_factor = 0.25;
    halfstep_report report = decide(m, 2048, 2048);
    assert_exactly(report.loss_scale, 256);
    assert_exactly(report.grad_factor, 0.125);
    assert_exactly(report.multiplier, 0x1p-11);
    assert_exactly(report.grad_norm, 1);
    model_destroy(m);
}

TEST(test_the_limit_on_consecutive_skips_can_be_set)
{
    model *m = model_create(1);
    m->job.max_consecutive_skips = 2;
    decide_on(m, true);
    decide_on(m, false);
    decide_on(m, true);
    assert_int_equal(halfstep_decide(context, &m->job, m->totals, m->report), HALFSTEP_COLLAPSED);
    assert_int_equal(m->job.progress->collapsed_at, 4);
    model_destroy(m);
}

/* A loss summed over 2^18 samples, whose mean gradient is 4,000. Returns the steps skipped. */
static int64_t skips_until_a_summed_loss_trains(bool deferred)
{
    const double samples = 0x1p18, mean_gradient = 4000;
    model *m = uniform_model(MASTERED_FP16, 1, 1, 0);
    model_add_scaler(m, halfstep_dynamic_scaler(128));
    m->job.grad_factor = deferred ? 1 / samples : 1;
    do {
        double factor = halfstep_loss_factor(m->job.scaler, deferred ? 1 : samples);
        set_gradients(m->tensors, factor * samples * mean_gradient);
    } while (try_step(m) != HALFSTEP_APPLIED);
    assert_exactly(m->report->grad_norm, mean_gradient);
    int64_t skipped = m->job.progress->skipped;
    model_destroy(m);
    return skipped;
}

TEST(test_a_large_sample_size_trains_whether_folded_in_or_deferred)
{
    assert_int_equal(skips_until_a_summed_loss_trains(false), 3);
    assert_int_equal(skips_until_a_summed_loss_trains(true), 21);
    assert_exactly(halfstep_loss_factor(NULL, 4), 0.25);
}

/* The first gradient of a loss held in fp16 is the scale itself, and 65536 is beyond fp16. */
TEST(test_an_fp16_loss_trains_after_one_skip)
{
    model *m = uniform_model(MASTERED_FP16, 1, 1, 0);
    model_add_scaler(m, halfstep_dynamic_scaler(65536));
    for (int step = 0; step < 5; step++) {
        set_gradients(m->tensors, halfstep_loss_factor(m->job.scaler, 1));
        try_step(m);
    }
    assert_close(read_mean(m->tensors, HALFSTEP_WEIGHT), 1 - 4e-3, 1e-6);
    model_destroy(m);
}

TEST(test_the_limits_of_the_scale_hold_for_any_deferred_factor)
{
    const struct {
        float scale, factor;
        bool overflows;
        double next;
    } cases[] = {
        {0x1p-14F, 0, true, 0x1p-14}, /* an unusable factor leaves the floor as it is */
        {8, INFINITY, true, 4},
        {0x1p127F, 0x1p120F, false, 0x1.fffffep127}, /* the ceiling is a float */
        {1, 0x1p20F, true, 1}, /* a limit that has moved past the scale does not push it */
        {1, 0x1p-30F, false, 1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        model *m = uniform_model(PLAIN_FP32, 1, 1, cases[i].overflows ? INFINITY : 0);
        model_add_scaler(m, halfstep_dynamic_scaler(1));
        model_add_float(m, &m->job.device_grad_factor, cases[i].factor);
        m->job.scaler->scale = cases[i].scale;
        m->job.scaler->growth_interval = 1;
        try_step(m);
        assert_exactly(m->job.scaler->scale, cases[i].next);
        model_destroy(m);
    }
}

TEST(test_a_fixed_scale_that_overflows_is_at_its_floor)
{
    model *m = uniform_model(PLAIN_FP32, 1, 1, INFINITY);
    model_add_scaler(m, halfstep_fixed_scaler(8));
    try_step(m);
    assert_true(m->report->at_floor);
    model_destroy(m);
}

TEST(test_totals_whose_sum_alone_is_not_finite_skip_the_step)
{
    model *m = uniform_model(PLAIN_FP32, 1, 1, 1);
    *m->totals = (halfstep_totals){.sum_of_squares = NAN, .largest = 1};
    assert_ok(halfstep_decide(context, &m->job, m->totals, m->report));
    assert_int_equal(m->report->outcome, HALFSTEP_SKIPPED_NONFINITE);
    model_destroy(m);
}

TEST(test_every_nan_in_a_report_has_the_same_bits)
{
    model *m = uniform_model(PLAIN_FP32, 1, 1, 1);
    model_add_float(m, &m->job.loss_scale, -NAN);
    store_bits(gradient_of(m->tensors), HALFSTEP_FP32, 0, 0xFFC12345U);
    try_step(m);
    const uint64_t quiet = UINT64_C(0x7FF8) << 48;
    assert_memory_equal(&m->report->loss_scale, &quiet, sizeof quiet);
    assert_memory_equal(&m->report->grad_norm, &quiet, sizeof quiet);
    assert_int_equal(load_bits(&m->job.tensor_reports->largest_grad, HALFSTEP_FP32, 0), 0x7FC00000);
    model_destroy(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_random_totals_are_decided_as_the_reference_does),
        cmocka_unit_test(test_random_overflows_move_the_scale_as_the_reference_does),
        cmocka_unit_test(test_clean_steps_double_the_scale_every_2000_until_the_ceiling),
        cmocka_unit_test(test_a_first_scale_outside_the_usual_bounds_widens_them),
        cmocka_unit_test(test_the_scale_stays_positive_and_finite_under_any_deferred_factor),
        cmocka_unit_test(test_a_fixed_scaler_never_moves),
        cmocka_unit_test(test_a_held_scaler_advances_once_for_all_its_jobs),
        cmocka_unit_test(test_gradients_are_unscaled_by_the_scale_that_produced_them),
        cmocka_unit_test(test_the_limit_on_consecutive_skips_can_be_set),
        cmocka_unit_test(test_a_large_sample_size_trains_whether_folded_in_or_deferred),
        cmocka_unit_test(test_an_fp16_loss_trains_after_one_skip),
        cmocka_unit_test(test_the_limits_of_the_scale_hold_for_any_deferred_factor),
        cmocka_unit_test(test_a_fixed_scale_that_overflows_is_at_its_floor),
        cmocka_unit_test(test_totals_whose_sum_alone_is_not_finite_skip_the_step),
        cmocka_unit_test(test_every_nan_in_a_report_has_the_same_bits),
    };
    return run_on_default_target(tests, COUNT_OF(tests));
}
