/* Lengths, pieces, repeats and gaps among a job's tensors. */
#include "support/harness.h"
#include "support/reference.h"
#include "support/scenario.h"

#include <sys/mman.h>
#include <unistd.h>

static void fill_tensor(const halfstep_tensor *t, uint64_t seed)
{
    uint64_t other_seed = ~seed;
    fill_random(t->weight, t->weight_type, t->size, -8, 0, &seed);
    fill_random(gradient_of(t), t->grad_type, t->size, -12, 0, &other_seed);
}

static void *advanced(const void *buffer, uint64_t bytes)
{
    return buffer ? (char *)buffer + bytes : NULL;
}

/* For int8 moments, `first` starts a block. */
static halfstep_tensor piece_of(halfstep_tensor t, uint64_t first, uint64_t size, int64_t *steps)
{
    t.size = size;
    t.first_index += first;
    t.steps = steps;
    t.weight = advanced(t.weight, first * type_bytes(t.weight_type));
    t.grad = advanced(t.grad, first * type_bytes(t.grad_type));
    t.master = advanced(t.master, first * (t.master_format == HALFSTEP_MASTER_SPLIT ? 2 : 4));
    for (int i = 0; i < HALFSTEP_MAX_MOMENTS; i++) {
        t.moments[i] = advanced(t.moments[i], first * (4U >> t.moment_format));
        t.moment_scales[i] = advanced(t.moment_scales[i], first / HALFSTEP_INT8_BLOCK * 4);
    }
    return t;
}

/* Kernels leave their fast path for these, so spread some through the tensor. */
static void add_faults(model *m)
{
    const halfstep_tensor *t = m->tensors;
    m->job.flags = HALFSTEP_NO_FINITE_CHECK;
    m->groups[0].lr = 100;
    for (uint64_t at = 300; at + 1 < t->size; at += 613) {
        store_bits(gradient_of(t), t->grad_type, at, encode(t->grad_type, at % 2 ? NAN : 1e30));
        store_bits(t->weight, t->weight_type, at + 1, infinity_bits(t->weight_type) - 1);
    }
}

/* Rules, formats and faults repeat with different periods. */
static model *long_model(size_t index, uint64_t size)
{
    model *m = model_create(1);
    model_add_group(m, reference_rules[index % 7 % REFERENCE_RULES].name)->momentum = 0.9;
    model_add_tensor(m, format_at(index), size)->first_index = (UINT64_C(1) << 32) - 512;
    fill_tensor(m->tensors, index);
    if (index % 5 < 2)
        add_faults(m);
    return m;
}

TEST(test_pieces_of_every_length_up_to_129_get_the_bits_of_one_long_tensor)
{
    enum { PIECES = 130 };
    for (size_t i = 0; i < ALL_FORMATS; i++) {
        format f = format_at(i);
        bool blocks = f.moments == HALFSTEP_MOMENTS_INT8;
        uint64_t size = blocks ? 1000 : PIECES * (PIECES - 1) / 2, first = 0;
        model *whole = long_model(i, size), *cut = long_model(i, size);

        halfstep_tensor pieces[PIECES];
        int64_t steps[PIECES] = {0};
        size_t count = 0;
        for (; first < size; first += pieces[count++].size) {
            uint64_t length = blocks ? count * HALFSTEP_INT8_BLOCK : count;
            length = length < size - first ? length : size - first;
            pieces[count] = piece_of(cut->tensors[0], first, length, &steps[count]);
        }
        cut->groups[0].tensors = pieces;
        cut->groups[0].tensor_count = count;
        cut->job.tensor_reports = NULL;

        apply_steps(whole, 2);
        apply_steps(cut, 2);
        *cut->tensors->steps = steps[count - 1];
        assert_string_equal(model_difference(whole, cut), "");
        assert_int_equal(whole->report->saturated, cut->report->saturated);
        model_destroy(whole);
        model_destroy(cut);
    }
}

/* Guard bytes show stray writes. Here a stray read faults too. */
TEST(test_no_access_strays_from_buffers_that_touch_unmapped_pages)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), most_buffers = 100, span = 2 * page;
    unsigned char *pages =
        mmap(NULL, most_buffers * span + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED, "mmap failed");
    for (size_t i = 0; i < most_buffers; i++)
        assert_int_equal(mprotect(pages + page + i * span, page, PROT_READ | PROT_WRITE), 0);

    for (uint64_t seed = 0; seed < 150; seed++) {
        scenario s = {seed, 300, 0, false};
        model *m = scenario_create(s);
        scenario_fill_gradients(m, s, 0);
        assert_true(m->region_count <= most_buffers);
        for (size_t i = 0; i < m->region_count; i++) {
            const region *r = &m->regions[i];
            unsigned char *place = pages + page + i * span + (seed % 4 ? page - r->bytes : 0);
            memcpy(place, m->memory + r->offset, r->bytes);
            memcpy(r->field, &place, sizeof place);
        }
        try_step(m);
        assert_true(model_is_sound(m));
        model_destroy(m);
    }
    munmap(pages, most_buffers * span + page);
}

TEST(test_empty_tensors_anywhere_among_1000_do_not_affect_the_others)
{
    enum { TENSORS = 1000 };
    model *crowd = model_create(TENSORS), *plain = model_create(TENSORS);
    model_add_group(crowd, "adamw");
    model_add_group(plain, "adamw");
    uint64_t seed = 1;
    for (size_t i = 0; i < TENSORS; i++) {
        uint64_t size = i == 0 || i == TENSORS - 1 ? 0 : random_below(&seed, 3);
        format f = format_at(i % FP32_MOMENT_FORMATS);
        halfstep_tensor *t = model_add_tensor(crowd, f, size);
        fill_tensor(t, i);
        if (size > 0) {
            model_add_tensor(plain, f, size)->noise_id = t->noise_id;
            fill_tensor(&plain->tensors[plain->tensor_count - 1], i);
        }
    }
    halfstep_tensor *last = &crowd->tensors[TENSORS - 1];
    last->weight = last->master = last->moments[0] = last->moments[1] = NULL;
    apply_steps(crowd, 2);
    apply_steps(plain, 2);

    const halfstep_tensor *twin = plain->tensors;
    for (const halfstep_tensor *t = crowd->tensors; t < last; t++) {
        if (t->size == 0)
            continue;
        assert_int_equal(*t->steps, 2);
        assert_true(read_element(t, HALFSTEP_SECOND_MOMENT, t->size - 1) > 0);
        assert_exactly(read_mean(t, HALFSTEP_WEIGHT), read_mean(twin++, HALFSTEP_WEIGHT));
    }
    assert_relative(crowd->report->grad_norm, plain->report->grad_norm, 1e-12);
    model_destroy(crowd);
    model_destroy(plain);
}

TEST(test_a_tensor_listed_twice_is_stepped_and_counted_once)
{
    model *m = uniform_model(SPLIT_BF16, 100, 1, 1);
    model_add_tensor(m, PLAIN_FP32, 5);
    model_add_tensor(m, SPLIT_BF16, 100);
    m->tensors[2] = m->tensors[0];
    apply_steps(m, 1);
    assert_int_equal(*m->tensors->steps, 1);
    assert_close(read_mean(m->tensors, HALFSTEP_WEIGHT), 0.999, 1e-7);
    assert_exactly(m->report->grad_norm, 10);
    model_destroy(m);
}

TEST(test_tensors_may_share_a_gradient)
{
    model *m = uniform_model(PLAIN_FP32, 30, 1, 1);
    halfstep_tensor *second = model_add_tensor(m, PLAIN_FP32, 30);
    second->grad = m->tensors->grad;
    apply_steps(m, 1);
    assert_close(read_mean(second, HALFSTEP_WEIGHT), -1e-3, 1e-9);
    model_destroy(m);
}

TEST(test_a_tensor_with_a_gradient_on_even_steps_only_has_its_own_count)
{
    model *m = uniform_model(MASTERED_FP16, 30, 1, 1),
          *alone = uniform_model(MASTERED_FP16, 30, 1, 1);
    m->groups[0].weight_decay = alone->groups[0].weight_decay = 0.1;
    set_gradients(model_add_tensor(m, PLAIN_FP32, 9), 2);
    const void *grad = m->tensors->grad;
    for (int step = 0; step < 10; step++) {
        m->tensors->grad = step % 2 ? NULL : grad;
        apply_steps(m, 1);
        assert_exactly(m->job.tensor_reports[0].largest_grad, step % 2 ? 0 : 1);
    }
    apply_steps(alone, 5);
    assert_int_equal(*m->tensors[1].steps, 10);
    assert_string_equal(model_difference(alone, m), "");
    model_destroy(m);
    model_destroy(alone);
}

TEST(test_a_group_added_later_is_stepped_from_its_own_first_step)
{
    model *m = uniform_model(PLAIN_FP32, 30, 1, 1);
    apply_steps(m, 5);
    model_add_group(m, "adam")->lr = 0.25;
    const halfstep_tensor *late = model_add_tensor(m, SPLIT_BF16, 7);
    set_gradients(late, 3);
    apply_steps(m, 1);
    assert_int_equal(*late->steps, 1);
    assert_close(read_mean(late, HALFSTEP_WEIGHT), -0.25, 1e-7);
    model_destroy(m);
}

TEST(test_a_step_never_writes_the_gradients)
{
    for (size_t i = 0; i < ALL_FORMATS; i++) {
        model *m = uniform_model(format_at(i), 150, 1, 24);
        model_add_scaler(m, halfstep_dynamic_scaler(8));
        m->job.max_grad_norm = 1;
        m->groups[0].rule = "adam";
        m->groups[0].options = HALFSTEP_MAXIMIZE;
        m->groups[0].weight_decay = 0.5;
        apply_steps(m, 1);
        for (uint64_t at = 0; at < m->tensors->size; at++)
            assert_exactly(load_value(m->tensors->grad, m->tensors->grad_type, at), 24);
        model_destroy(m);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_pieces_of_every_length_up_to_129_get_the_bits_of_one_long_tensor),
        cmocka_unit_test(test_no_access_strays_from_buffers_that_touch_unmapped_pages),
        cmocka_unit_test(test_empty_tensors_anywhere_among_1000_do_not_affect_the_others),
        cmocka_unit_test(test_a_tensor_listed_twice_is_stepped_and_counted_once),
        cmocka_unit_test(test_tensors_may_share_a_gradient),
        cmocka_unit_test(test_a_tensor_with_a_gradient_on_even_steps_only_has_its_own_count),
        cmocka_unit_test(test_a_group_added_later_is_stepped_from_its_own_first_step),
        cmocka_unit_test(test_a_step_never_writes_the_gradients),
    };
    return run_on_every_target(tests, COUNT_OF(tests));
}
