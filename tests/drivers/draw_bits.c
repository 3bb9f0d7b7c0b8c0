/* Prints the token and the exact log-probability that the host's sampler draws from hard cases, on
 * both routes. scripts/test-arm.sh compares two architectures' lines. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/sampler.h"
#include "measure/selftest/draws.h"

enum { VOCAB_SIZE = 700, N_CASES = 300 };

static void print_draws(ps_draw_case *each, void *scratch)
{
    const int32_t drawn[PS_DRAWN_POSITIONS] = {0};
    for (int32_t output = 0; output < each->span.n_outputs; output++) {
        ps_sampled result = {0};
        ps_sample_output(each->logits + output * VOCAB_SIZE, VOCAB_SIZE, &each->span, output, drawn,
                         scratch, &result);
        printf("%d %a %d\n", result.token, result.logprob, result.rounds);
    }
}

int main(void)
{
    ps_draw_source source = {.state = 1,
                             .vocab_size = VOCAB_SIZE,
                             .max_history = 200,
                             .max_outputs = PS_CASE_MAX_ROWS,
                             .features = PS_CASE_ALL};
    void *scratch = ps_arena_alloc(&source.memory, 1, ps_sample_scratch_bytes(VOCAB_SIZE));
    ps_draw_case each;
    ps_error error;
    int32_t n_done = 0;
    for (; scratch && n_done < N_CASES && ps_draw_source_next(&source, &each, &error) == PS_OK;
         n_done++) {
        print_draws(&each, scratch);
        each.span.draw.route = PS_ROUTE_REJECTION;
        print_draws(&each, scratch);
    }
    ps_arena_free(&source.memory);
    return n_done == N_CASES ? EXIT_SUCCESS : EXIT_FAILURE;
}
