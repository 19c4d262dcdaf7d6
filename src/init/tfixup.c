/* T-Fixup (Huang, Perez, Ba and Volkovs, 2020), with the factors of its authors' code. */
#include <math.h>

#include "cpu/float_mode.h"
#include "step/descriptions.h"
#include "step/messages.h"

static const char *description_problem(const halfstep_tfixup *tensor)
{
    if ((unsigned)tensor->role > HALFSTEP_ROLE_ZERO)
        return "the role is unknown. Use a HALFSTEP_ROLE_* value";
    if ((unsigned)tensor->stack > HALFSTEP_DECODER)
        return "the stack is unknown. Use HALFSTEP_ENCODER or HALFSTEP_DECODER";
    if (tensor->layers == 0)
        return "layers is 0. Give the depth of the tensor's own stack";
    if (tensor->fan_in == 0 && tensor->role != HALFSTEP_ROLE_ZERO)
        return "fan_in is 0. Give the matrix's input width, or for an embedding the model's";
    if (tensor->fan_out == 0 && tensor->role <= HALFSTEP_ROLE_MLP)
        return "fan_out is 0. Give the matrix's output width";
    return NULL;
}

static halfstep_status import_description(const halfstep_tfixup *given, halfstep_tfixup *tensor,
                                          char *message)
{
    if (!given)
        return halfstep_refuse(message, "T-Fixup: the description is NULL.");
    const halfstep_status status =
        halfstep_import(&halfstep_tfixup_type, tensor, given, given->struct_size, message);
    const char *problem = status == HALFSTEP_OK ? description_problem(tensor) : NULL;
    return problem ? halfstep_refuse(message, "T-Fixup: %s.", problem) : status;
}

/* Not inlined, like fill, so that no arithmetic moves out of the default floating-point mode. */
__attribute__((noinline)) static double gain_of(const halfstep_tfixup *tensor)
{
    double layers = (double)tensor->layers;
    double nine_n = 1.0 / sqrt(sqrt(9.0 * layers));
    switch (tensor->role) {
    case HALFSTEP_ROLE_QUERY:
    case HALFSTEP_ROLE_KEY:
        return sqrt(0.5);
    case HALFSTEP_ROLE_VALUE:
    case HALFSTEP_ROLE_ATTENTION_OUTPUT:
    case HALFSTEP_ROLE_MLP:
        return tensor->stack == HALFSTEP_ENCODER ? 0.67 / sqrt(sqrt(layers)) : nine_n;
    case HALFSTEP_ROLE_EMBEDDING:
        return nine_n;
    case HALFSTEP_ROLE_OUTPUT_PROJECTION:
    case HALFSTEP_ROLE_PROJECTION_BIAS:
        return 1.0;
    default:
        return 0.0;
    }
}

/* SplitMix64's output function (Steele, Lea and Flood, 2014). */
static uint64_t scramble(uint64_t bits)
{
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31);
}

/* Inside (0, 1). */
static double uniform(uint64_t stream, uint64_t index)
{
    return ((double)(scramble(stream + index * 0x9e3779b97f4a7c15U) >> 12) + 0.5) * 0x1p-52;
}

static void fill_uniform(float *values, uint64_t size, uint64_t stream, double bound)
{
    for (uint64_t i = 0; i < size; i++)
        values[i] = (float)(bound * (2.0 * uniform(stream, i) - 1.0));
}

/* Box and Muller, 1958. */
static void fill_normal(float *values, uint64_t size, uint64_t stream, double deviation)
{
    const double turn = 6.283185307179586;
    for (uint64_t i = 0; i < size; i += 2) {
        double radius = deviation * sqrt(-2.0 * log(uniform(stream, i)));
        double angle = turn * uniform(stream, i + 1);
        values[i] = (float)(radius * cos(angle));
        if (i + 1 < size)
            values[i + 1] = (float)(radius * sin(angle));
    }
}

__attribute__((noinline)) static void fill(const halfstep_tfixup *tensor, uint64_t seed,
                                           float *values, uint64_t size)
{
    /* The role and stack join the seed, so that one seed does not make a query equal its key. */
    uint64_t stream = scramble(scramble(seed) + 2 * (uint64_t)tensor->role + tensor->stack + 1);
    double gain = gain_of(tensor);
    double fan_in = (double)tensor->fan_in;
    switch (tensor->role) {
    case HALFSTEP_ROLE_EMBEDDING:
    case HALFSTEP_ROLE_OUTPUT_PROJECTION:
        fill_normal(values, size, stream, gain / sqrt(fan_in));
        break;
    case HALFSTEP_ROLE_PROJECTION_BIAS:
        fill_uniform(values, size, stream, gain / sqrt(fan_in));
        break;
    case HALFSTEP_ROLE_ZERO:
        for (uint64_t i = 0; i < size; i++)
            values[i] = 0.0F;
        break;
    default:
        fill_uniform(values, size, stream, gain * sqrt(6.0 / (fan_in + (double)tensor->fan_out)));
    }
}

double halfstep_tfixup_gain(const halfstep_tfixup *tensor)
{
    halfstep_tfixup ours = {0};
    if (import_description(tensor, &ours, NULL) != HALFSTEP_OK)
        return NAN;
    const fenv_t callers = enter_default_float_mode();
    const volatile double gain = gain_of(&ours);
    restore_float_mode(&callers);
    return gain;
}

halfstep_status halfstep_tfixup_fill(const halfstep_tfixup *tensor, uint64_t seed, float *values,
                                     uint64_t size, char *message)
{
    clear_message(message);
    halfstep_tfixup ours = {0};
    const halfstep_status status = import_description(tensor, &ours, message);
    if (status != HALFSTEP_OK)
        return status;
    if (!values && size > 0)
        return halfstep_refuse(message, "T-Fixup: values is NULL. Give a buffer of `size` floats.");
    const fenv_t callers = enter_default_float_mode();
    fill(&ours, seed, values, size);
    restore_float_mode(&callers);
    return HALFSTEP_OK;
}
