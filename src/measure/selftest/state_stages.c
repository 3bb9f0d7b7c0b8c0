/* The conformance suite's stages for models with mixers: what plan/state.h promises. */
#include <string.h>

#include "measure/selftest/session.h"

/* A span, how many of its last rows are tentative, and how many of those then stand. */
typedef struct {
    int32_t n_rows, n_tentative, n_accepted;
} draft;

/* Every row has an output. The rows that won't stand get other tokens than the text's. */
static ps_span *add_draft(session *run, int32_t slot, draft rows)
{
    sequence *at = &run->slots[slot];
    ps_span *span = ps_session_add(run, slot, rows.n_rows, rows.n_rows);
    const int32_t end = at->position;
    at->position = at->first_wrong = end - rows.n_tentative + rows.n_accepted;
    memcpy(at->draft, at->source->tokens, end * sizeof *at->draft);
    for (int32_t position = at->first_wrong; position < end; position++)
        at->draft[position] = (at->draft[position] + 1) % run->plan->vocab_size;
    span->tokens = at->draft + span->first_position;
    span->state.n_tentative = rows.n_tentative;
    at->next.n_accepted = rows.n_accepted;
    if (at->first_wrong < end) /* within a request, a token that was given never changes */
        at->request = ++run->n_requests;
    return span;
}

/* Each slot goes through LONG_REPLY rows, more than the ring holds. Together they accept every
 * count of rows, before spans of one row, short spans and long ones. */
static void run_generated_drafts(session *run)
{
    enum { N_STEPS = 7 };
    static const draft drafts[MIN_SLOTS][N_STEPS] = {
        {{8, 7, 0}, {8, 7, 7}, {8, 7, 3}, {11, 0, 0}},
        {{8, 7, 1}, {8, 7, 6}, {1, 1, 1}, {14, 7, 2}, {1, 0, 0}, {3, 2, 2}, {1, 0, 0}},
        {{3, 2, 2}, {8, 7, 5}, {7, 7, 4}, {1, 0, 0}, {8, 7, 7}, {2, 0, 0}},
        {{12, 7, 7}, {12, 5, 1}, {2, 2, 0}, {4, 0, 0}},
    };
    ps_session_begin(run, "with drafts");
    for (int32_t slot = 0; slot < MIN_SLOTS; slot++) {
        ps_session_start(run, slot, &run->texts[2]);
        ps_session_add(run, slot, SHORT_PROMPT, 0);
    }
    ps_session_flush(run);
    for (int32_t step = 0; step < N_STEPS; step++) {
        for (int32_t slot = 0; slot < MIN_SLOTS; slot++)
            if (drafts[slot][step].n_rows > 0)
                add_draft(run, slot, drafts[slot][step]);
        ps_session_flush(run);
    }
}

/* The first span is all tentative, so the second finds another sequence's S in its slot. */
static void run_prompt_drafts(session *run)
{
    ps_session_begin(run, "with drafts in a prompt");
    const text *source = &run->texts[0];
    ps_session_start(run, 2, source);
    add_draft(run, 2, (draft){3, 3, 1});
    ps_session_flush(run);
    const int32_t n_rows = source->n_prompt - 1,
                  n_tentative = PS_MIN(n_rows, PS_MAX_TENTATIVE_ROWS);
    add_draft(run, 2, (draft){n_rows, n_tentative, n_tentative / 2});
    ps_session_flush(run);
    const int32_t n_left = source->n_prompt - run->slots[2].position;
    ps_session_step(run, 2, n_left, n_left);
    ps_session_step(run, 2, 1, 1);
}

void ps_session_run_drafts(session *run)
{
    run_generated_drafts(run);
    run_prompt_drafts(run);
}

/* Saved in the middle of a long span and at the end of a short one. The slots that saved go on,
 * and then each takes over the other's sequence. */
static void run_prompt_snapshots(session *run)
{
    ps_session_begin(run, "with snapshots of prompts");
    const int32_t n_prompt = run->texts[0].n_prompt, middle = n_prompt / 3 + 1;
    ps_session_start(run, 0, &run->texts[0]);
    ps_session_start(run, 1, &run->texts[2]);
    ps_session_save(ps_session_add(run, 0, n_prompt, 1), middle, 2);
    ps_session_save(ps_session_add(run, 1, 2, 0), 2, 0);
    ps_session_flush(run);
    ps_session_add(run, 0, 1, 1);
    ps_session_add(run, 1, SHORT_PROMPT - 2, 1);
    ps_session_flush(run);

    ps_session_resume(run, 3, 0, middle, 2);
    ps_session_resume(run, 0, 1, 2, 0);
    ps_session_add(run, 0, SHORT_PROMPT - 2, SHORT_PROMPT - 2);
    ps_session_save(ps_session_add(run, 3, n_prompt - middle, n_prompt - middle), n_prompt, 1);
    ps_session_flush(run);
    ps_session_resume(run, 2, 3, n_prompt, 1);
    ps_session_step(run, 2, 1, 1);
}

/* Saved between accepted and tentative rows, restored by two spans at once, and then replaced by
 * a span that restores it. */
static void run_generated_snapshots(session *run)
{
    ps_session_begin(run, "with snapshots of generated rows");
    const int32_t first = SHORT_PROMPT + 6, second = first + 9;
    for (int32_t slot = 0; slot < 2; slot++) {
        ps_session_start(run, slot, &run->texts[2]);
        ps_session_add(run, slot, SHORT_PROMPT, 0);
    }
    ps_session_flush(run);
    add_draft(run, 0, (draft){6, 5, 3});
    ps_session_add(run, 1, 7, 0);
    ps_session_flush(run);
    ps_session_save(add_draft(run, 0, (draft){6, 4, 1}), first, 0);
    ps_session_flush(run);
    ps_session_step(run, 0, 1, 1);

    ps_session_resume(run, 2, 0, first, 0);
    ps_session_resume(run, 3, 1, first, 0);
    ps_session_add(run, 3, 1, 1);
    add_draft(run, 2, (draft){4, 3, 1});
    ps_session_flush(run);
    ps_session_resume(run, 1, 2, first, 0);
    ps_session_save(ps_session_add(run, 1, 12, 12), second, 0);
    ps_session_flush(run);
    ps_session_resume(run, 0, 1, second, 0);
    ps_session_save(ps_session_add(run, 0, 1, 1), second + 1, 2);
    ps_session_flush(run);
    ps_session_resume(run, 3, 0, second + 1, 2);
    ps_session_step(run, 3, 2, 2);
}

void ps_session_run_snapshots(session *run)
{
    run_prompt_snapshots(run);
    run_generated_snapshots(run);
}
