/* Draws with the host's sampler.
 *
 * Each case on standard input is a `request` and then its float32 logits. For each, the output has
 * a ps_sampled for every position from 0 to n_draws - 1. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/sampler.h"

typedef struct {
    int32_t vocab_size, n_draws;
    ps_sampling sampling;
} request;

int main(void)
{
    bool ok = true;
    for (request next; ok && fread(&next, sizeof next, 1, stdin) == 1;) {
        const size_t size = next.vocab_size;
        float *logits = malloc(size * sizeof *logits);
        uint64_t *scratch = malloc(size * sizeof *scratch);
        ok = logits && scratch && fread(logits, sizeof *logits, size, stdin) == size;
        for (int32_t position = 0; ok && position < next.n_draws; position++) {
            const ps_sampled drawn =
                ps_sample_row(logits, next.vocab_size, &next.sampling, position, scratch);
            ok = fwrite(&drawn, sizeof drawn, 1, stdout) == 1;
        }
        free(logits);
        free(scratch);
    }
    return !ok;
}
