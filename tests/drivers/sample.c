/* Draws with the host's sampler.
 *
 * Each case on standard input is a `request`, its float32 logits, and then those of these that it
 * has: history, bias, breakers, spared tokens, mask. For each, the output has a ps_sampled for each
 * of n_draws seeds, counting up from the request's. */
#include <stdio.h>

#include "backends/sampler.h"
#include "base/memory.h"

typedef struct {
    int32_t vocab_size, n_draws, history_size, target, n_top, route;
    int32_t has_bias, has_breakers, has_spared, has_mask;
    ps_sampling sampling;
} request;

typedef struct {
    ps_arena memory;
    bool failed;
} reader;

/* Every array has 4-byte items. NULL for none. */
static const void *read_array(reader *input, size_t count)
{
    if (count == 0)
        return NULL;
    void *items = ps_arena_alloc(&input->memory, count, 4);
    input->failed |= !items || fread(items, 4, count, stdin) != count;
    return items;
}

static bool run_case(reader *input, const request *next)
{
    const int32_t size = next->vocab_size, n_words = PS_CEIL_DIV(size, 32);
    ps_span span = {
        .first_position = next->history_size - 1,
        .n_rows = 1,
        .n_outputs = 1,
        .sampling = next->sampling,
        .draw = {.targets = &next->target, .n_top = next->n_top, .route = (ps_route)next->route},
    };
    const float *logits = read_array(input, size);
    span.draw.history = read_array(input, next->history_size);
    span.draw.bias = read_array(input, next->has_bias * size);
    span.draw.breakers = read_array(input, next->has_breakers * n_words);
    span.draw.spared = read_array(input, next->has_spared * n_words);
    span.draw.mask = read_array(input, next->has_mask * n_words);
    void *scratch = ps_arena_alloc(&input->memory, 1, ps_sample_scratch_bytes(size));
    if (input->failed || !scratch || !logits || !span.draw.history)
        return false;
    span.tokens = span.draw.history + span.first_position;
    for (int32_t i = 0; i < next->n_draws; i++, span.sampling.seed++) {
        ps_sampled drawn;
        ps_sample_output(logits, size, &span, 0, NULL, scratch, &drawn);
        if (fwrite(&drawn, sizeof drawn, 1, stdout) != 1)
            return false;
    }
    return true;
}

int main(void)
{
    bool ok = true;
    for (request next; ok && fread(&next, sizeof next, 1, stdin) == 1;) {
        reader input = {0};
        ok = run_case(&input, &next);
        ps_arena_free(&input.memory);
    }
    return !ok;
}
