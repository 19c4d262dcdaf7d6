/* Stochastic weights, and bf16 and int8 moments. */
#include "support/harness.h"

static format stochastic(halfstep_type type)
{
    return (format){type, HALFSTEP_MASTER_STOCHASTIC, HALFSTEP_FP32, HALFSTEP_MOMENTS_FP32};
}

static format with_moments(halfstep_moments moments)
{
    return (format){.moments = moments};
}

/* One step of SGD sets each weight to `target` before rounding. */
static model *rounding_model(halfstep_type type, uint64_t size, double target)
{
    model *m = model_create(2);
    model_add_group(m, "sgd")->lr = 1;
    set_gradients(model_add_tensor(m, stochastic(type), size), -target);
    return m;
}

/* Five standard deviations of the share of heads among `draws` tosses. */
static double sampling_error(double probability, double draws)
{
    return 5 * sqrt(probability * (1 - probability) / draws);
}

TEST(test_stochastic_rounding_picks_a_neighbour_without_bias)
{
    enum { SIZE = 20000 };
    static const double shares[] = {0, 1.0 / 256, 0.25, 0.5, 255.0 / 256};
    /* Below a power of two, at one, and among fp16's subnormals. */
    static const double starts[] = {1, -1.5, 2 - 0x1p-7, 0x3p-24, -0x1p-14, 0};
    for (halfstep_type type = HALFSTEP_FP16; type <= HALFSTEP_BF16; type++) {
        for (size_t i = 0; i < COUNT_OF(starts) * COUNT_OF(shares); i++) {
            double start = starts[i / COUNT_OF(shares)], share = shares[i % COUNT_OF(shares)];
            double gap = copysign(spacing(type, start), start);
            model *m = rounding_model(type, SIZE, start + share * gap);
            m->job.seed = i;
            apply_steps(m, 1);
            uint32_t inner = encode(type, start), away = 0;
            for (size_t at = 0; at < SIZE; at++) {
                uint32_t bits = load_bits(m->tensors->weight, type, at);
                require(bits == inner || bits == inner + 1, "%a became %#x", start, bits);
                away += bits - inner;
            }
            assert_close((double)away / SIZE, share, sampling_error(share, SIZE));
            model_destroy(m);
        }
    }
}

TEST(test_each_stochastic_weight_follows_updates_far_below_its_precision)
{
    enum { SIZE = 256, STEPS = 1000 };
    for (halfstep_type type = HALFSTEP_FP16; type <= HALFSTEP_BF16; type++) {
        double gap = spacing(type, 0.75), share = 0.05;
        model *m = rounding_model(type, SIZE, -share * gap);
        set_weights(m->tensors, 1);
        apply_steps(m, STEPS);
        double expected = 1 - STEPS * share * gap,
               error = STEPS * gap * sampling_error(share, STEPS);
        for (size_t at = 0; at < SIZE; at++)
            assert_close(load_value(m->tensors->weight, type, at), expected, error);
        assert_close(read_mean(m->tensors, HALFSTEP_WEIGHT), expected, error / sqrt(SIZE));
        model_destroy(m);
    }
}

enum { TOSSES = 4096 };

/* Rounds a tie in each element, and returns the share that fall as they do with all zeros. */
static double agreement(uint64_t seed, uint64_t noise_id, int64_t steps, uint64_t first_index)
{
    model *models[2];
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        model *m = models[i] = rounding_model(HALFSTEP_BF16, TOSSES, 1 + 0x1p-8);
        m->job.seed = i ? seed : 0;
        m->tensors->noise_id = i ? noise_id : 0;
        *m->tensors->steps = i ? steps : 0;
        m->tensors->first_index = i ? first_index : 0;
        m->job.progress->applied = (int64_t)i;
        apply_steps(m, 1);
    }
    int equal = 0;
    for (size_t at = 0; at < TOSSES; at++)
        equal += load_bits(models[0]->tensors->weight, HALFSTEP_BF16, at) ==
                 load_bits(models[1]->tensors->weight, HALFSTEP_BF16, at);
    model_destroy(models[0]);
    model_destroy(models[1]);
    return (double)equal / TOSSES;
}

TEST(test_replicas_get_equal_noise_and_any_other_seed_tensor_step_or_index_fresh_noise)
{
    double error = sampling_error(0.5, TOSSES);
    assert_exactly(agreement(0, 0, 0, 0), 1);
    for (int bit = 0; bit < 48; bit += bit < 8 ? 1 : 8) {
        uint64_t other = UINT64_C(1) << bit;
        assert_close(agreement(other, 0, 0, 0), 0.5, error);
        assert_close(agreement(0, other, 0, 0), 0.5, error);
    }
    /* Steps need not be independent, since evenly spread noise makes smaller errors. The tests of
     * bias judge that. */
    for (int bit = 0; bit <= 20; bit++) {
        assert_close(agreement(0, 0, 0, UINT64_C(1) << bit), 0.5, error);
        assert_true(agreement(0, 0, INT64_C(1) << bit, 0) < 0.99);
    }
    assert_close(agreement(1, 1, 0, 0), 0.5, error);
    assert_close(agreement(0, 1, 1, 0), 0.5, error);
}

enum { SAMPLES = 40, SAMPLE_SIZE = HALFSTEP_INT8_BLOCK };

/* Tensor 0 is exact. Only separate tensors are sure to get independent noise, so each of the others
 * is one sample. Their mean error must be within five standard errors of zero. */
static void assert_unbiased(const model *m, halfstep_part part)
{
    const float *exact = m->tensors->moments[part];
    double sum = 0, sum_of_squares = 0;
    for (size_t sample = 1; sample <= SAMPLES; sample++) {
        float *rounded = read_part(&m->tensors[sample], part);
        double error = 0;
        for (size_t at = 0; at < SAMPLE_SIZE; at++)
            error += ((double)rounded[at] / exact[at] - 1) / SAMPLE_SIZE;
        sum += error;
        sum_of_squares += error * error;
        free(rounded);
    }
    double mean = sum / SAMPLES, variance = sum_of_squares / SAMPLES - mean * mean;
    assert_close(mean, 0, 5 * sqrt(variance / (SAMPLES - 1)));
}

/* What is rounded depends on earlier roundings, so a small bias in each would add up. */
static void assert_moments_follow_fp32_on_average(bool varying)
{
    static const double betas[] = {0.5, 0.9, 0.99};
    for (size_t i = 0; i < 2 * COUNT_OF(betas); i++) {
        model *m = model_create(SAMPLES + 1);
        halfstep_group *group = model_add_group(m, "adam");
        group->beta1 = group->beta2 = betas[i / 2];
        model_add_tensor(m, PLAIN_FP32, SAMPLE_SIZE);
        halfstep_moments moments = i % 2 ? HALFSTEP_MOMENTS_INT8 : HALFSTEP_MOMENTS_BF16;
        for (size_t sample = 1; sample <= SAMPLES; sample++)
            model_add_tensor(m, with_moments(moments), SAMPLE_SIZE);
        float *grad = gradient_of(m->tensors);
        for (size_t sample = 1; sample <= SAMPLES; sample++)
            m->tensors[sample].grad = grad;

        uint64_t seed = i;
        for (int step = 0; step < 120; step++) {
            if (varying || step == 0)
                fill_random(grad, HALFSTEP_FP32, SAMPLE_SIZE, -2, 0, &seed);
            for (size_t at = 0; at < SAMPLE_SIZE; at++)
                grad[at] = fabsf(grad[at]);
            apply_steps(m, 1);
        }
        assert_unbiased(m, HALFSTEP_FIRST_MOMENT);
        assert_unbiased(m, HALFSTEP_SECOND_MOMENT);
        model_destroy(m);
    }
}

TEST(test_compact_moments_of_varying_gradients_are_unbiased)
{
    assert_moments_follow_fp32_on_average(true);
}

TEST(test_compact_moments_of_constant_gradients_are_unbiased)
{
    assert_moments_follow_fp32_on_average(false);
}

TEST(test_a_bf16_second_moment_rises_and_decays_without_sticking)
{
    model *m = uniform_model(with_moments(HALFSTEP_MOMENTS_BF16), 64, 1, 0.1);
    apply_steps(m, 3000);
    assert_relative(read_mean(m->tensors, HALFSTEP_SECOND_MOMENT), 0.0095, 0.03);
    set_gradients(m->tensors, 0);
    apply_steps(m, 2000);
    assert_relative(read_mean(m->tensors, HALFSTEP_SECOND_MOMENT), 0.001285, 0.06);
    model_destroy(m);
}

TEST(test_an_int8_second_moment_decays_beside_one_that_stays)
{
    enum { SIZE = HALFSTEP_INT8_BLOCK };
    model *m = uniform_model(with_moments(HALFSTEP_MOMENTS_INT8), SIZE, 1, 0.1);
    float values[SIZE];
    fill_value(values, HALFSTEP_FP32, SIZE, 0.01);
    assert_ok(halfstep_write(context, m->tensors, HALFSTEP_SECOND_MOMENT, values));
    set_gradients(m->tensors, 0);
    fill_value(gradient_of(m->tensors), HALFSTEP_FP32, 1, 0.1);
    apply_steps(m, 2000);
    double others = SIZE * read_mean(m->tensors, HALFSTEP_SECOND_MOMENT) -
                    read_element(m->tensors, HALFSTEP_SECOND_MOMENT, 0);
    assert_relative(others / (SIZE - 1), 0.01 * pow(0.999, 2000), 0.2);
    model_destroy(m);
}

static double largest_move_in_a_step(model *m)
{
    float *before = read_part(m->tensors, HALFSTEP_WEIGHT);
    apply_steps(m, 1);
    float *after = read_part(m->tensors, HALFSTEP_WEIGHT);
    double largest = 0;
    for (uint64_t at = 0; at < m->tensors->size; at++)
        largest = fmax(largest, fabs((double)after[at] - before[at]));
    free(before);
    free(after);
    return largest;
}

TEST(test_one_outlier_in_a_block_keeps_every_update_within_a_few_lr)
{
    static const char *const rules[] = {"adamw", "adabelief"};
    static const double outliers[] = {1e3, 1, 1e-2, 1e-4};
    for (size_t i = 0; i < 4 * COUNT_OF(outliers); i++) {
        uint64_t seed = i;
        model *m = uniform_model(with_moments(HALFSTEP_MOMENTS_INT8), 200, 0, 0);
        m->groups[0].rule = rules[i % 2];
        m->groups[0].options = 0;
        m->groups[0].eps = i % 2 ? 1e-16 : 1e-8;
        bool lasting = i / 2 % 2;
        for (int step = 0; step < 100; step++) {
            fill_random(gradient_of(m->tensors), HALFSTEP_FP32, 200, -21, -20, &seed);
            if (step == 10 || lasting)
                fill_value(gradient_of(m->tensors), HALFSTEP_FP32, 1,
                           outliers[i / 4] * (step % 2 ? -1 : 1));
            double move = largest_move_in_a_step(m) / m->groups[0].lr;
            require(move <= 4, "case %d, step %d moved by %g lr", (int)i, step, move);
        }
        model_destroy(m);
    }
}

/* The mean distance that weights cover when gradients are 2^exponent on average, and noisy. */
static double distance_covered(halfstep_moments moments, int exponent)
{
    uint64_t seed = 1;
    model *m = uniform_model(with_moments(moments), 300, 0, 0);
    m->groups[0].eps = ldexp(1e-3, exponent);
    float *grad = gradient_of(m->tensors), mean = ldexpf(1, exponent);
    for (int step = 0; step < 100; step++) {
        fill_random(grad, HALFSTEP_FP32, 300, exponent - 2, exponent + 1, &seed);
        for (size_t at = 0; at < 300; at++)
            grad[at] += mean;
        apply_steps(m, 1);
    }
    double distance = -read_mean(m->tensors, HALFSTEP_WEIGHT);
    model_destroy(m);
    return distance;
}

TEST(test_tiny_and_huge_gradients_train_as_with_fp32_moments)
{
    static const int exponents[] = {-45, -30, 0, 55};
    for (size_t i = 0; i < COUNT_OF(exponents); i++) {
        double expected = distance_covered(HALFSTEP_MOMENTS_FP32, exponents[i]);
        assert_true(expected > 0.03);
        assert_relative(distance_covered(HALFSTEP_MOMENTS_BF16, exponents[i]), expected, 0.01);
        assert_relative(distance_covered(HALFSTEP_MOMENTS_INT8, exponents[i]), expected, 0.02);
    }
}

TEST(test_an_int8_block_is_stored_apart_from_its_neighbours)
{
    enum { SIZE = 2 * HALFSTEP_INT8_BLOCK + 5 };
    static const float magnitudes[] = {1e-20F, 1e30F, 1};
    model *m = uniform_model(with_moments(HALFSTEP_MOMENTS_INT8), SIZE, 0, 0);
    float values[SIZE];
    for (size_t at = 0; at < SIZE; at++)
        values[at] = magnitudes[at / HALFSTEP_INT8_BLOCK] * (float)(1 + at % 5);
    for (halfstep_part part = 0; part <= HALFSTEP_SECOND_MOMENT; part++) {
        assert_ok(halfstep_write(context, m->tensors, part, values));
        float *stored = read_part(m->tensors, part);
        for (size_t at = 0; at < SIZE; at++)
            assert_relative(stored[at], values[at], 1.0 / 16);
        free(stored);
    }
    model_destroy(m);
}

/* A binade holds eight evenly spaced levels. */
static double level_below(int top_exponent, int level)
{
    int binades = (level + 7) / 8;
    return ldexp(1 + (8 * binades - level) / 8.0, top_exponent - binades);
}

TEST(test_every_int8_code_has_its_documented_value)
{
    enum { SIZE = 256, TOP = -3 };
    model *m = uniform_model(with_moments(HALFSTEP_MOMENTS_INT8), SIZE, 0, 0);
    for (halfstep_part part = 0; part <= HALFSTEP_SECOND_MOMENT; part++) {
        for (int code = 0; code < SIZE; code++) {
            ((uint8_t *)m->tensors->moments[part])[code] = (uint8_t)code;
            m->tensors->moment_scales[part][code / HALFSTEP_INT8_BLOCK] = ldexpf(1, TOP);
        }
        float *values = read_part(m->tensors, part);
        for (int code = 0; code < SIZE; code++) {
            double first = code % 128 == 127 ? 0 : level_below(TOP, code % 128);
            double expected = part == HALFSTEP_SECOND_MOMENT ? level_below(TOP, code)
                              : code < 128                   ? first
                                                             : -first;
            assert_exactly(values[code], expected);
        }
        free(values);
    }
    model_destroy(m);
}

TEST(test_idle_int8_moments_reach_zero_and_are_never_tiny)
{
    enum { SIZE = HALFSTEP_INT8_BLOCK + 5 };
    static const double smallest[] = {0x1p-100, 0x1p-126};
    uint64_t seed = 1;
    model *m = uniform_model(with_moments(HALFSTEP_MOMENTS_INT8), SIZE, 0, 0);
    m->groups[0].beta1 = m->groups[0].beta2 = 0.5;
    fill_random(gradient_of(m->tensors), HALFSTEP_FP32, SIZE, -20, 0, &seed);
    apply_steps(m, 1);
    set_gradients(m->tensors, 0);
    for (int step = 1; step <= 140; step++) {
        apply_steps(m, 1);
        for (halfstep_part part = 0; part <= HALFSTEP_SECOND_MOMENT; part++) {
            float *values = read_part(m->tensors, part);
            for (size_t at = 0; at < SIZE; at++)
                require(values[at] == 0 || (step < 140 && fabsf(values[at]) >= smallest[part]),
                        "moment %d is %a after %d steps", (int)part, values[at], step);
            free(values);
        }
    }
    model_destroy(m);
}

TEST(test_the_padding_of_an_int8_tail_stays_out_of_its_scale)
{
    /* AdaBelief adds eps to every second moment, but a NaN gradient holds the real ones at 0. */
    model *m = uniform_model(with_moments(HALFSTEP_MOMENTS_INT8), 3, 1, NAN);
    m->groups[0].rule = "adabelief";
    m->job.flags = HALFSTEP_NO_FINITE_CHECK;
    apply_steps(m, 1);
    assert_exactly(*m->tensors->moment_scales[HALFSTEP_SECOND_MOMENT], 0);
    model_destroy(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_stochastic_rounding_picks_a_neighbour_without_bias),
        cmocka_unit_test(test_each_stochastic_weight_follows_updates_far_below_its_precision),
        cmocka_unit_test(
            test_replicas_get_equal_noise_and_any_other_seed_tensor_step_or_index_fresh_noise),
        cmocka_unit_test(test_compact_moments_of_varying_gradients_are_unbiased),
        cmocka_unit_test(test_compact_moments_of_constant_gradients_are_unbiased),
        cmocka_unit_test(test_a_bf16_second_moment_rises_and_decays_without_sticking),
        cmocka_unit_test(test_an_int8_second_moment_decays_beside_one_that_stays),
        cmocka_unit_test(test_one_outlier_in_a_block_keeps_every_update_within_a_few_lr),
        cmocka_unit_test(test_tiny_and_huge_gradients_train_as_with_fp32_moments),
        cmocka_unit_test(test_an_int8_block_is_stored_apart_from_its_neighbours),
        cmocka_unit_test(test_every_int8_code_has_its_documented_value),
        cmocka_unit_test(test_idle_int8_moments_reach_zero_and_are_never_tiny),
        cmocka_unit_test(test_the_padding_of_an_int8_tail_stays_out_of_its_scale),
    };
    return run_on_every_target(tests, COUNT_OF(tests));
}
