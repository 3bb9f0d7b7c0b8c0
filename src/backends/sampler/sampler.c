/* One output, from logits to result. The passes are in headers so that they are compiled here for
 * each instruction set. */
#include "backends/sampler.h"

#include "backends/sampler/adjust.h"
#include "backends/sampler/rejection.h"
#include "backends/sampler/select.h"
#include "base/memory.h"

typedef struct {
    const float *logits;
    int32_t vocab_size;
    const ps_span *span;
    int32_t output;
    const int32_t *drawn;
    void *scratch; /* [vocab_size] tallies and later keys, then [vocab_size] adjusted logits */
} output_job;

_Static_assert(sizeof(ps_sample_tally) == sizeof(uint64_t), "tallies and keys share their room");

size_t ps_sample_scratch_bytes(int32_t vocab_size)
{
    return (size_t)vocab_size * (sizeof(uint64_t) + sizeof(float));
}

static logit_row adjust_row(const output_job *job, logit_row raw, int32_t position)
{
    const ps_span *span = job->span;
    const ps_sample_adjustment adjustment = {
        .logits = raw.logits,
        .vocab_size = raw.size,
        .exceeds_limit = raw.magnitude > PS_LOGIT_LIMIT,
        .sampling = &span->sampling,
        .draw = &span->draw,
        .history = {span->draw.history, span->tokens, job->drawn, span->first_position,
                    position + 1},
        .tallies = job->scratch,
    };
    float *adjusted = (float *)(adjustment.tallies + raw.size);
    return ps_sample_adjust(&adjustment, adjusted) ? scan_row(adjusted, raw.size) : raw;
}

static int32_t draw(const output_job *job, logit_row raw, int32_t *rounds)
{
    const ps_span *span = job->span;
    const int32_t position = span->first_position + span->n_rows - span->n_outputs + job->output;
    const logit_row row = adjust_row(job, raw, position);
    if (ps_sample_takes_first(&span->sampling, row.max))
        return next_at_least(row, 0, row.max);
    const chain at = start_chain(row, &span->sampling, position, job->scratch);
    if (span->draw.route == PS_ROUTE_REJECTION && ps_sample_can_reject(&span->sampling)) {
        const rejection tried = draw_by_rejection(&at);
        *rounds = tried.rounds;
        if (tried.token >= 0)
            return tried.token;
    }
    return draw_by_selection(&at, span->draw.spared);
}

static void list_alternatives(logit_row raw, float normaliser, int32_t n_top, uint64_t *keys,
                              ps_token_logprob *top)
{
    for (int32_t n_keys = gather_keys(raw, -INFINITY, n_top, keys); n_keys > 0; n_keys--) {
        select_largest(keys, n_keys, n_keys);
        const int32_t token = ps_sample_key_token(keys[n_keys - 1]);
        top[n_keys - 1] = (ps_token_logprob){token, raw.logits[token] - raw.max - normaliser};
    }
}

static void sample(const output_job *job, ps_sampled *result)
{
    const ps_span *span = job->span;
    const ps_draw *wanted = &span->draw;
    const logit_row raw = scan_row(job->logits, job->vocab_size);
    *result = (ps_sampled){.token = -1};
    if (!isfinite(raw.magnitude))
        return;
    const int32_t target = wanted->targets ? wanted->targets[job->output] : -1;
    const float normaliser = log_normaliser(raw);
    result->token = target >= 0 ? target : draw(job, raw, &result->rounds);
    result->logprob = raw.logits[result->token] - raw.max - normaliser;
    const int32_t next = job->output + 1;
    result->confirms = next <= span->drafts.n_drafts &&
                       result->token == ps_sample_token(span->tokens[next],
                                                        span->first_position + next, job->drawn);
    if (wanted->n_top > 0)
        list_alternatives(raw, normaliser, wanted->n_top, job->scratch, result->top);
}

#ifdef __x86_64__
/* The same source in wider registers, where fmaf is an instruction rather than a call. */
__attribute__((target("avx2,fma"), flatten)) static void sample_avx2(const output_job *job,
                                                                     ps_sampled *result)
{
    sample(job, result);
}
#endif

void ps_sample_output(const float *logits, int32_t vocab_size, const ps_span *span, int32_t output,
                      const int32_t *drawn, void *scratch, ps_sampled *result)
{
    const output_job job = {logits, vocab_size, span, output, drawn, scratch};
    if (ps_span_skips(span, output))
        return;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        sample_avx2(&job, result);
        return;
    }
#endif
    sample(&job, result);
}

/* A row that follows a failed draw is discarded, but must still name a token. */
void ps_sample_remember(const ps_span *span, const ps_sampled *last, int32_t *drawn)
{
    if (!ps_span_skips(span, span->n_outputs - 1))
        drawn[(span->first_position + span->n_rows) % PS_DRAWN_POSITIONS] = PS_MAX(last->token, 0);
}
