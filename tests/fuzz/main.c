/* The libFuzzer target over the whole C API. The first byte picks the part. */
#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count)
{
    void (*const parts[])(input *) = {fuzz_step, fuzz_step, fuzz_history, fuzz_tfixup};
    input in = {bytes, bytes + count};
    ONE_OF(&in, parts)(&in);
    return 0;
}
