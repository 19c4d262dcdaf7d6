#include "support/harness.h"
#include "support/reference.h"

static void assert_skips_and_changes_nothing(model *m, halfstep_outcome outcome, size_t culprit)
{
    uint64_t before = tensors_digest(m);
    halfstep_progress progress = *m->job.progress;
    m->tensors[culprit].name = "head.bias";
    assert_int_equal(try_step(m), outcome);
    assert_contains(halfstep_message(context), "head.bias");
    assert_int_equal(tensors_digest(m), before);
    assert_int_equal(m->job.progress->applied, progress.applied);
    assert_int_equal(m->job.progress->skipped, progress.skipped + 1);
    for (size_t i = 0; i < m->tensor_count; i++)
        assert_int_equal(halfstep_at_fault(m->report, &m->job.tensor_reports[i]) != 0,
                         i == culprit);
}

TEST(test_overflow_in_the_last_element_changes_nothing_but_the_scaler)
{
    static const double faults[] = {NAN, -NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < ALL_FORMATS; i++) {
        for (size_t trial = 0; trial < 2 * COUNT_OF(faults); trial++) {
            model *m = uniform_model(format_at(i), 40, 1, 0.5);
            if (trial % 2)
                model_add_scaler(m, halfstep_dynamic_scaler(1024));
            model_add_group(m, "lion");
            const halfstep_tensor *last = model_add_tensor(m, format_at(i), 131);
            set_gradients(last, 0.5);
            apply_steps(m, 1);
            store_bits(gradient_of(last), last->grad_type, 130,
                       encode(last->grad_type, faults[trial / 2]));
            assert_skips_and_changes_nothing(m, HALFSTEP_SKIPPED_NONFINITE, 1);
            if (m->job.scaler)
                assert_exactly(m->job.scaler->scale, 512);
            model_destroy(m);
        }
    }
}

TEST(test_a_nan_is_found_at_every_position_beside_huge_values)
{
    for (halfstep_type type = HALFSTEP_FP32; type <= HALFSTEP_BF16; type++) {
        model *m = uniform_model((format){.grad = type}, 300, 1, 0);
        for (uint64_t at = 0; at < m->tensors->size; at++) {
            set_gradients(m->tensors, decode(type, infinity_bits(type) - 1));
            store_bits(gradient_of(m->tensors), type, at, infinity_bits(type) + 1);
            assert_ok(halfstep_scan(context, &m->job, m->totals));
            assert_false(isfinite(m->totals->largest));
            assert_true(isnan(m->job.tensor_reports[0].largest_grad));
        }
        model_destroy(m);
    }
}

TEST(test_a_nan_is_found_anywhere_in_a_tensor_shared_among_threads)
{
    enum { SIZE = SHARED_SIZE };
    model *m = uniform_model(SPLIT_BF16, SIZE, 1, 1);
    for (uint64_t at = 0; at < SIZE; at += 50000) {
        store_bits(gradient_of(m->tensors), HALFSTEP_BF16, at, encode(HALFSTEP_BF16, NAN));
        assert_skips_and_changes_nothing(m, HALFSTEP_SKIPPED_NONFINITE, 0);
        store_bits(gradient_of(m->tensors), HALFSTEP_BF16, at, 0);
    }
    model_destroy(m);
}

TEST(test_a_gradient_too_large_for_a_moment_is_skipped_unless_clipped)
{
    const format formats[] = {PLAIN_FP32, SPLIT_BF16};
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        model *m = uniform_model(formats[i], 20, 1, 1);
        set_gradients(model_add_tensor(m, formats[i], 20), 1e21);
        assert_skips_and_changes_nothing(m, HALFSTEP_SKIPPED_TOO_LARGE, 1);
        set_gradients(&m->tensors[1], -0x1p63);
        assert_skips_and_changes_nothing(m, HALFSTEP_SKIPPED_TOO_LARGE, 1);
        m->job.max_grad_norm = 1;
        apply_steps(m, 1);
        assert_string_equal(halfstep_message(context), "");
        assert_false(halfstep_at_fault(m->report, &m->job.tensor_reports[1]));
        model_destroy(m);
    }
}

TEST(test_a_gradient_that_overflows_once_unscaled_is_skipped_without_backing_off)
{
    model *m = uniform_model(PLAIN_FP32, 20, 1, 1);
    set_gradients(model_add_tensor(m, PLAIN_FP32, 20), 1e36);
    model_add_scaler(m, halfstep_dynamic_scaler(0x1p-10F));
    m->job.max_grad_norm = 1;
    assert_skips_and_changes_nothing(m, HALFSTEP_SKIPPED_UNSCALING, 1);
    assert_exactly(m->job.scaler->scale, 0x1p-10);
    model_destroy(m);
}

TEST(test_nan_gradients_for_ever_collapse_at_the_50th_step_and_the_run_can_go_on)
{
    for (int scaled = 0; scaled < 3; scaled++) {
        model *m = uniform_model(MASTERED_FP16, 20, 1, NAN);
        if (scaled)
            model_add_scaler(m, halfstep_dynamic_scaler(65536));
        for (int step = 1; step <= 200; step++) {
            assert_int_equal(halfstep_step(context, &m->job, m->report),
                             step < 50 ? HALFSTEP_OK : HALFSTEP_COLLAPSED);
            assert_int_equal(m->report->collapsed != 0, step >= 50);
            assert_int_equal(m->report->consecutive_skips, step);
            assert_int_equal(m->job.progress->collapsed_at, step < 50 ? 0 : 50);
        }
        assert_contains(halfstep_message(context), "200");
        assert_exactly(m->report->next_loss_scale, scaled ? 0x1p-14 : 1);
        assert_true(!scaled || m->report->at_floor);

        set_gradients(m->tensors, 0);
        apply_steps(m, 1);
        assert_exactly(read_mean(m->tensors, HALFSTEP_WEIGHT), 1);
        assert_int_equal(m->job.progress->consecutive_skips, 0);
        assert_int_equal(m->job.progress->collapsed_at, 50);
        model_destroy(m);
    }
}

TEST(test_an_overflow_found_elsewhere_skips_the_step)
{
    for (uint64_t flags = 0; flags <= HALFSTEP_NO_FINITE_CHECK; flags++) {
        model *m = uniform_model(SPLIT_BF16, 20, 1, 1);
        m->job.flags = flags;
        model_add_float(m, &m->job.found_overflow, 0);
        apply_steps(m, 1);
        uint64_t before = tensors_digest(m);
        *(float *)m->job.found_overflow = 2;
        assert_int_equal(try_step(m), HALFSTEP_SKIPPED_NONFINITE);
        assert_int_equal(tensors_digest(m), before);
        model_destroy(m);
    }
}

/* These may live on a GPU, where nothing can be refused. */
TEST(test_an_unusable_scale_or_factor_on_the_device_skips_the_step)
{
    static const struct {
        float loss_scale, grad_factor;
    } cases[] = {{0, 1}, {NAN, 1}, {1, NAN}, {1, INFINITY}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        model *m = uniform_model(PLAIN_FP32, 20, 1, (double)(i % 2));
        model_add_float(m, &m->job.loss_scale, cases[i / 2].loss_scale);
        model_add_float(m, &m->job.device_grad_factor, cases[i / 2].grad_factor);
        uint64_t before = tensors_digest(m);
        assert_int_equal(try_step(m), HALFSTEP_SKIPPED_UNSCALING);
        assert_int_equal(tensors_digest(m), before);
        model_destroy(m);
    }
}

TEST(test_without_a_check_an_unusable_element_stays_put_and_the_rest_move)
{
    enum { SIZE = 421, GAP = 140 };
    static const double faults[] = {NAN, INFINITY, -1e21, -INFINITY};
    for (size_t i = 0; i < ALL_FORMATS; i++) {
        format f = format_at(i);
        if (f.master == HALFSTEP_MASTER_STOCHASTIC)
            continue;
        model *m = uniform_model(f, SIZE, 1, 1);
        const halfstep_tensor *t = m->tensors;
        m->job.flags = HALFSTEP_NO_FINITE_CHECK;
        m->groups[0].weight_decay = 0.1;
        apply_steps(m, 1);
        double weight = read_mean(t, HALFSTEP_WEIGHT);
        for (size_t at = 0; at < SIZE; at += GAP)
            store_bits(gradient_of(t), f.grad, at, encode(f.grad, faults[at / GAP]));
        apply_steps(m, 1);
        assert_true(isnan(m->report->grad_norm));
        assert_int_equal(m->report->saturated, COUNT_OF(faults));

        double rounding = f.moments == HALFSTEP_MOMENTS_FP32 ? 1e-3 : 0.25;
        float *weights = read_part(t, HALFSTEP_WEIGHT),
              *means = read_part(t, HALFSTEP_FIRST_MOMENT);
        for (size_t at = 0; at < SIZE; at++) {
            assert_relative(weight - weights[at], at % GAP ? 1.1e-3 : 0, rounding);
            assert_relative(means[at], at % GAP ? 0.19 : 0.1, rounding);
        }
        free(weights);
        free(means);
        model_destroy(m);
    }
}

TEST(test_without_a_check_no_rule_or_format_moves_on_a_non_finite_gradient)
{
    for (size_t i = 0; i < 2 * (size_t)REFERENCE_RULES; i++) {
        model *m = model_create(ALL_FORMATS);
        m->job.flags = HALFSTEP_NO_FINITE_CHECK;
        model_add_group(m, reference_rules[i / 2].name)->weight_decay = 0.1;
        for (size_t f = 0; f < ALL_FORMATS; f++) {
            const halfstep_tensor *t = model_add_tensor(m, format_at(f), 21);
            set_weights(t, 1);
            set_gradients(t, i % 2 ? NAN : -INFINITY);
        }
        apply_steps(m, 1);
        for (size_t f = 0; f < ALL_FORMATS; f++) {
            assert_exactly(read_mean(&m->tensors[f], HALFSTEP_WEIGHT), 1);
            assert_int_equal(m->job.tensor_reports[f].saturated, 21);
        }
        assert_true(model_is_sound(m));
        model_destroy(m);
    }
}

TEST(test_clipping_or_a_loss_scale_keeps_the_check_on)
{
    for (int scaled = 0; scaled < 3; scaled++) {
        model *m = uniform_model(PLAIN_FP32, 20, 1, INFINITY);
        m->job.flags = HALFSTEP_NO_FINITE_CHECK;
        if (scaled == 2)
            model_add_float(m, &m->job.loss_scale, 8);
        else if (scaled)
            model_add_scaler(m, halfstep_dynamic_scaler(8));
        else
            m->job.max_grad_norm = 1;
        assert_skips_and_changes_nothing(m, HALFSTEP_SKIPPED_NONFINITE, 0);
        model_destroy(m);
    }
}

/* Two ranks have gradients, one has a tensor without any, and one has an empty shard. */
TEST(test_ranks_that_add_their_totals_skip_together_and_keep_one_scale)
{
    enum { RANKS = 4 };
    model *ranks[RANKS];
    for (size_t r = 0; r < RANKS; r++) {
        ranks[r] = uniform_model(MASTERED_FP16, r == 3 ? 0 : 8, 1, 64);
        model_add_scaler(ranks[r], halfstep_dynamic_scaler(64));
        ranks[r]->job.max_grad_norm = 1;
    }
    ranks[2]->tensors->grad = NULL;

    for (int step = 0; step < 2; step++) {
        halfstep_totals sum = {0};
        for (size_t r = 0; r < RANKS; r++) {
            assert_ok(halfstep_check(context, &ranks[r]->job));
            assert_ok(halfstep_scan(context, &ranks[r]->job, ranks[r]->totals));
            sum.sum_of_squares += ranks[r]->totals->sum_of_squares;
            sum.largest += ranks[r]->totals->largest;
        }
        for (size_t r = 0; r < RANKS; r++) {
            model *m = ranks[r];
            assert_ok(halfstep_decide(context, &m->job, &sum, m->report));
            assert_ok(halfstep_update(context, &m->job, m->report));
            assert_int_equal(m->report->outcome,
                             step ? HALFSTEP_SKIPPED_NONFINITE : HALFSTEP_APPLIED);
            assert_exactly(m->report->grad_norm, step ? INFINITY : 4);
            assert_exactly(m->job.scaler->scale, step ? 32 : 64);
        }
        set_gradients(ranks[1]->tensors, INFINITY);
    }
    assert_int_equal(*ranks[0]->tensors->steps, 1);
    for (size_t r = 0; r < RANKS; r++)
        model_destroy(ranks[r]);
}

TEST(test_the_message_gives_the_reason_for_a_skip)
{
    model *m = uniform_model(PLAIN_FP32, 4, 1, 0x1p100);
    assert_int_equal(try_step(m), HALFSTEP_SKIPPED_TOO_LARGE);
    assert_contains(halfstep_message(context), "too large for a moment");
    m->job.grad_factor = 0x1p100;
    assert_int_equal(try_step(m), HALFSTEP_SKIPPED_UNSCALING);
    assert_contains(halfstep_message(context), "beyond fp32");

    /* The factor alone is beyond fp32, which is not the fault of a gradient of zeros. */
    set_gradients(m->tensors, 0);
    m->job.grad_factor = 0x1p200;
    assert_int_equal(try_step(m), HALFSTEP_SKIPPED_UNSCALING);
    assert_false(halfstep_at_fault(m->report, m->job.tensor_reports));
    model_destroy(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_overflow_in_the_last_element_changes_nothing_but_the_scaler),
        cmocka_unit_test(test_a_nan_is_found_at_every_position_beside_huge_values),
        cmocka_unit_test(test_a_nan_is_found_anywhere_in_a_tensor_shared_among_threads),
        cmocka_unit_test(test_a_gradient_too_large_for_a_moment_is_skipped_unless_clipped),
        cmocka_unit_test(
            test_a_gradient_that_overflows_once_unscaled_is_skipped_without_backing_off),
        cmocka_unit_test(
            test_nan_gradients_for_ever_collapse_at_the_50th_step_and_the_run_can_go_on),
        cmocka_unit_test(test_an_overflow_found_elsewhere_skips_the_step),
        cmocka_unit_test(test_an_unusable_scale_or_factor_on_the_device_skips_the_step),
        cmocka_unit_test(test_without_a_check_an_unusable_element_stays_put_and_the_rest_move),
        cmocka_unit_test(test_without_a_check_no_rule_or_format_moves_on_a_non_finite_gradient),
        cmocka_unit_test(test_clipping_or_a_loss_scale_keeps_the_check_on),
        cmocka_unit_test(test_ranks_that_add_their_totals_skip_together_and_keep_one_scale),
        cmocka_unit_test(test_the_message_gives_the_reason_for_a_skip),
    };
    return run_on_every_target(tests, COUNT_OF(tests));
}
