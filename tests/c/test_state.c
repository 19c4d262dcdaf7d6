/* The weight is the truth; reading and writing state. */
#include "support/harness.h"

#include <float.h>

enum { SIZE = 150 };

/* Its masters hold remainders of both signs. */
static model *stepped_model(format f)
{
    uint64_t seed = 1;
    model *m = uniform_model(f, SIZE, 0, 0);
    fill_random(m->tensors->weight, f.weight, SIZE, -4, 0, &seed);
    fill_random(gradient_of(m->tensors), f.grad, SIZE, -4, 0, &seed);
    apply_steps(m, 3);
    m->groups[0].lr = 0;
    return m;
}

TEST(test_the_next_step_starts_from_a_weight_written_from_outside)
{
    static const double written[] = {5, -5, 0.0, -0.0};
    for (size_t i = 0; i < WEIGHT_FORMATS * COUNT_OF(written); i++) {
        format f = format_at(i % WEIGHT_FORMATS);
        double value = written[i / WEIGHT_FORMATS];
        bool stale_remainder = f.master == HALFSTEP_MASTER_SPLIT && value != 0;
        model *m = stepped_model(f);
        set_weights(m->tensors, value);
        for (int pass = 0; pass < 2; pass++) {
            float *masters = read_part(m->tensors, HALFSTEP_WEIGHT);
            for (size_t at = 0; at < SIZE; at++) {
                assert_exactly(load_value(m->tensors->weight, f.weight, at), value);
                assert_close(masters[at], value,
                             stale_remainder ? spacing(f.weight, value) / 2 : 0);
            }
            free(masters);
            apply_steps(m, 1);
        }
        model_destroy(m);
    }
}

TEST(test_writing_one_weight_leaves_the_other_masters_exact)
{
    for (size_t i = 0; i < EXACT_WEIGHT_FORMATS; i++) {
        model *m = stepped_model(format_at(i));
        float *before = read_part(m->tensors, HALFSTEP_WEIGHT);
        fill_value(m->tensors->weight, m->tensors->weight_type, 1, 0);
        apply_steps(m, 1);
        float *after = read_part(m->tensors, HALFSTEP_WEIGHT);
        assert_exactly(after[0], 0);
        assert_memory_equal(after + 1, before + 1, (SIZE - 1) * sizeof *after);
        free(before);
        free(after);
        model_destroy(m);
    }
}

TEST(test_a_stale_remainder_never_poisons_a_weight_at_the_ends_of_bf16)
{
    static const uint16_t weights[] = {0x0000, 0x8000, 0x0001, 0x8001, 0x7f7f, 0xff7f};
    static const int16_t remainders[] = {INT16_MIN, -1, 1, INT16_MAX};
    model *m = uniform_model(SPLIT_BF16, COUNT_OF(weights) * COUNT_OF(remainders), 0, 0);
    const halfstep_tensor *t = m->tensors;
    for (size_t i = 0; i < t->size; i++) {
        ((uint16_t *)t->weight)[i] = weights[i % COUNT_OF(weights)];
        ((int16_t *)t->master)[i] = remainders[i / COUNT_OF(weights)];
    }
    apply_steps(m, 1);
    assert_true(model_is_sound(m));
    for (size_t i = 0; i < t->size; i++)
        assert_exactly(load_value(t->weight, HALFSTEP_BF16, i),
                       decode(HALFSTEP_BF16, weights[i % COUNT_OF(weights)]));
    model_destroy(m);
}

TEST(test_state_copied_by_reading_and_writing_keeps_its_values)
{
    for (size_t i = 0; i < ALL_FORMATS; i++) {
        model *saved = stepped_model(format_at(i)),
              *loaded = uniform_model(format_at(i), SIZE, 9, 0);
        for (halfstep_part part = 0; part <= HALFSTEP_WEIGHT; part++) {
            if (part == HALFSTEP_MAX_SECOND_MOMENT)
                continue;
            bool rescaled =
                part != HALFSTEP_WEIGHT && format_at(i).moments == HALFSTEP_MOMENTS_INT8;
            float *values = read_part(saved->tensors, part);
            assert_ok(halfstep_write(context, loaded->tensors, part, values));
            float *copies = read_part(loaded->tensors, part);
            for (size_t at = 0; at < SIZE; at++)
                assert_relative(copies[at], values[at], rescaled ? 1e-6 : 0);
            free(values);
            free(copies);
        }
        assert_true(model_guards_intact(loaded));
        model_destroy(saved);
        model_destroy(loaded);
    }
}

TEST(test_writing_rounds_to_nearest_and_saturates)
{
    const float values[] = {FLT_MAX, -FLT_MAX, 1.0F / 3, -0.7F, 1e-3F};
    for (size_t i = 0; i < WEIGHT_FORMATS; i++) {
        format f = format_at(i);
        f.moments = HALFSTEP_MOMENTS_BF16;
        model *m = uniform_model(f, COUNT_OF(values), 0, 0);
        const halfstep_tensor *t = m->tensors;
        assert_ok(halfstep_write(context, t, HALFSTEP_WEIGHT, values));
        assert_ok(halfstep_write(context, t, HALFSTEP_FIRST_MOMENT, values));
        for (size_t at = 0; at < COUNT_OF(values); at++) {
            uint32_t past_the_end = at < 2 && f.weight != HALFSTEP_FP32;
            assert_int_equal(load_bits(t->weight, f.weight, at),
                             encode(f.weight, values[at]) - past_the_end);
            assert_int_equal(load_bits(t->moments[0], HALFSTEP_BF16, at),
                             encode(HALFSTEP_BF16, values[at]) - (at < 2));
        }
        assert_true(model_is_sound(m));
        model_destroy(m);
    }
}

TEST(test_writing_a_bad_value_is_refused_before_anything_is_stored)
{
    static const struct {
        halfstep_part part;
        float value;
    } cases[] = {{HALFSTEP_WEIGHT, NAN},
                 {HALFSTEP_WEIGHT, -INFINITY},
                 {HALFSTEP_FIRST_MOMENT, INFINITY},
                 {HALFSTEP_SECOND_MOMENT, NAN},
                 {HALFSTEP_SECOND_MOMENT, -1e-30F}};
    for (size_t i = 0; i < ALL_FORMATS; i++) {
        model *m = stepped_model(format_at(i));
        m->tensors->name = "embed.weight";
        uint64_t before = model_digest(m);
        float values[SIZE] = {0};
        values[SIZE - 1] = cases[i % COUNT_OF(cases)].value;
        assert_int_equal(
            halfstep_write(context, m->tensors, cases[i % COUNT_OF(cases)].part, values),
            HALFSTEP_INVALID);
        assert_contains(halfstep_message(context), "embed.weight");
        assert_int_equal(model_digest(m), before);
        model_destroy(m);
    }
}

TEST(test_reading_and_writing_need_only_that_parts_buffers)
{
    float values[] = {1, 2, 3}, moment[3];
    halfstep_tensor t = {.size = 3, .moments = {NULL, moment}};
    assert_ok(halfstep_write(context, &t, HALFSTEP_SECOND_MOMENT, values));
    assert_exactly(read_mean(&t, HALFSTEP_SECOND_MOMENT), 2);
    assert_int_equal(halfstep_read(context, &t, HALFSTEP_FIRST_MOMENT, values), HALFSTEP_INVALID);
    assert_int_equal(halfstep_write(context, &t, HALFSTEP_WEIGHT, values), HALFSTEP_INVALID);
    assert_int_equal(halfstep_read(context, &t, (halfstep_part)4, values), HALFSTEP_INVALID);
}

TEST(test_an_lr_of_minus_zero_gives_the_bits_of_zero)
{
    model *models[2];
    for (int i = 0; i < 2; i++) {
        models[i] = uniform_model(PLAIN_FP32, 4, -0.0, 1);
        models[i]->groups->lr = i ? -0.0 : 0.0;
        apply_steps(models[i], 1);
    }
    assert_string_equal(model_difference(models[0], models[1]), "");
    model_destroy(models[0]);
    model_destroy(models[1]);
}

TEST(test_writing_the_largest_float_saturates_an_int8_moment)
{
    format f = PLAIN_FP32;
    f.moments = HALFSTEP_MOMENTS_INT8;
    model *m = uniform_model(f, 1, 1, 1);
    assert_ok(
        halfstep_write(context, m->tensors, HALFSTEP_SECOND_MOMENT, &(float){0x1.fffffep127F}));
    assert_exactly(read_mean(m->tensors, HALFSTEP_SECOND_MOMENT), 0x1.ep127);
    model_destroy(m);
}

TEST(test_minus_zero_and_subnormals_are_written_to_int8_as_zero_is)
{
    format f = PLAIN_FP32;
    f.moments = HALFSTEP_MOMENTS_INT8;
    const float tops[] = {0, 0x1p-126F, 0x1p-100F, 1, FLT_MAX};
    for (size_t i = 0; i < 2 * COUNT_OF(tops); i++) {
        const halfstep_part part = i % 2 ? HALFSTEP_SECOND_MOMENT : HALFSTEP_FIRST_MOMENT;
        const float values[] = {tops[i / 2], 0, -0.0F, 0x1p-149F, 0x1p-127F};
        model *m = uniform_model(f, COUNT_OF(values), 1, 1);
        assert_ok(halfstep_write(context, m->tensors, part, values));
        const double zero = read_element(m->tensors, part, 1);
        assert_true(zero >= 0 && zero <= fmax(tops[i / 2] * 0x1p-30, 0x1p-126));
        for (size_t at = 2; at < COUNT_OF(values); at++)
            assert_exactly(read_element(m->tensors, part, at), zero);
        model_destroy(m);
    }
}

TEST(test_an_infinite_weight_such_as_a_masks_stays_infinite)
{
    model *m = uniform_model(MASTERED_FP16, 4, -INFINITY, 1);
    apply_steps(m, 1);
    assert_exactly(read_mean(m->tensors, HALFSTEP_WEIGHT), -INFINITY);
    model_destroy(m);
}

TEST(test_an_infinite_amsgrad_maximum_is_brought_into_range_and_reported)
{
    model *m = model_create(1);
    model_add_group(m, "adam")->options = HALFSTEP_AMSGRAD;
    fill_value(model_add_tensor(m, PLAIN_FP32, 1)->moments[2], HALFSTEP_FP32, 1, INFINITY);
    apply_steps(m, 1);
    assert_int_equal(m->report->saturated, 1);
    assert_true(model_is_sound(m));
    model_destroy(m);
}

TEST(test_a_coefficient_beyond_fp32_times_zero_is_zero)
{
    model *m = uniform_model(PLAIN_FP32, 4, 0, 0);
    m->groups->lr = m->groups->weight_decay = 3e38;
    apply_steps(m, 1);
    assert_int_equal(m->report->saturated, 0);
    assert_exactly(read_mean(m->tensors, HALFSTEP_WEIGHT), 0);
    model_destroy(m);
}

TEST(test_the_padding_of_a_tail_is_not_counted_as_saturated)
{
    format f = PLAIN_FP32;
    f.moments = HALFSTEP_MOMENTS_BF16;
    model *m = model_create(1);
    model_add_group(m, "adabelief")->eps = 3.4e38; /* alone too large for a bf16 moment */
    model_add_tensor(m, f, 1);
    apply_steps(m, 1);
    assert_int_equal(m->report->saturated, 1);
    model_destroy(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_next_step_starts_from_a_weight_written_from_outside),
        cmocka_unit_test(test_writing_one_weight_leaves_the_other_masters_exact),
        cmocka_unit_test(test_a_stale_remainder_never_poisons_a_weight_at_the_ends_of_bf16),
        cmocka_unit_test(test_state_copied_by_reading_and_writing_keeps_its_values),
        cmocka_unit_test(test_writing_rounds_to_nearest_and_saturates),
        cmocka_unit_test(test_writing_a_bad_value_is_refused_before_anything_is_stored),
        cmocka_unit_test(test_reading_and_writing_need_only_that_parts_buffers),
        cmocka_unit_test(test_an_lr_of_minus_zero_gives_the_bits_of_zero),
        cmocka_unit_test(test_writing_the_largest_float_saturates_an_int8_moment),
        cmocka_unit_test(test_minus_zero_and_subnormals_are_written_to_int8_as_zero_is),
        cmocka_unit_test(test_an_infinite_weight_such_as_a_masks_stays_infinite),
        cmocka_unit_test(test_an_infinite_amsgrad_maximum_is_brought_into_range_and_reported),
        cmocka_unit_test(test_a_coefficient_beyond_fp32_times_zero_is_zero),
        cmocka_unit_test(test_the_padding_of_a_tail_is_not_counted_as_saturated),
    };
    return run_on_every_target(tests, COUNT_OF(tests));
}
