/* Inside the conformance suite: one model's texts, and the steps that take them through a back
 * end. Each step's logits and draws are checked as it is collected. */
#ifndef PS_MEASURE_SELFTEST_SESSION_H
#define PS_MEASURE_SELFTEST_SESSION_H

#include "measure/selftest/conformance.h"

enum { N_TEXTS = 3, SHORT_PROMPT = 5, MIN_SLOTS = 4, N_SNAPSHOTS = 3 };
/* The last text's generated rows, in a model with mixers or experts. It still fits in one page. */
enum { LONG_REPLY = 24 };
/* Its rows in a plan that pools, where every text is all prompt. */
enum { POOLED_PROMPT = 29 };

/* Fixed tokens: a prompt, then rows that are fed as generated ones. */
typedef struct {
    int32_t n_prompt, size;
    int32_t *tokens; /* [size] */
    /* [size, ps_plan_result_width]: ref's at first, then those of the back end alone. A pooled row
     * is that of the text up to its position. */
    float *results;
    int32_t second_segment;
} text;

/* A slot on its way through a text. */
typedef struct {
    const text *source;
    int32_t position;
    int32_t *pages;
    ps_request_id request;
    ps_span_state next;  /* what its next span has to accept or restore */
    int32_t first_wrong; /* a draft's rows from this position on don't have the text's tokens */
    int32_t *draft;      /* [max_positions]: the text with those tokens */
} sequence;

typedef enum {
    RECORD,  /* stores a row's logits */
    COMPARE, /* checks them against the stored ones within the tolerance, then stores them */
    EQUAL,   /* checks that they have the stored bits */
} row_check;

/* Errors are sticky: after the first, nothing more is run. */
typedef struct {
    const ps_conformance *suite;
    const ps_plan *plan;
    ps_error *error;
    ps_arena memory;
    ps_limits limits;
    ps_backend *backend;
    const char *stage;
    row_check check;
    float worst_error;
    uint64_t counter; /* of random numbers */

    text texts[N_TEXTS];
    text sliding_text; /* it outruns the window by some pages; empty if that would be long */
    sequence *slots;
    int32_t *pool; /* every page once; slots take them in turn */
    int32_t n_pages_taken;
    ps_request_id n_requests;
    int32_t window;         /* the plan's widest, or 0 */
    int32_t *window_page;   /* [n_pages + 1]: the one that goes with each page, and a spare */
    int32_t *window_tables; /* [max_sequences, pages of max_positions]: those of the step's spans */

    ps_span *spans; /* the step being gathered */
    int32_t n_spans, n_rows;
    ps_sampled *sampled;
    float *row, *pooled; /* one result, and all of a step that pools */
    void *scratch;
} session;

static inline bool ps_session_failed(const session *run)
{
    return run->error->code != PS_OK;
}

int32_t ps_session_random(session *run, int32_t limit);
/* The tokens of the history win, the rarest first, so that any fault in it shows. */
void ps_session_depend_on_history(ps_sampling *sampling);
/* Of the logits last read. */
ps_status ps_session_check_draw(session *run, const ps_span *span, int32_t output,
                                const ps_sampled *found);

/* Frees all pages and window pages and shuffles them, so that a stage finds other rows' data in its
 * pages. */
void ps_session_begin(session *run, const char *stage);
void ps_session_start(session *run, int32_t slot, const text *source);
/* A new request in slot `to` takes over the pages of `from`, and goes on from a snapshot. */
void ps_session_resume(session *run, int32_t to, int32_t from, int32_t position, int32_t snapshot);
/* Adds the slot's next rows to the step, after running the step if they don't fit. */
ps_span *ps_session_add(session *run, int32_t slot, int32_t n_rows, int32_t n_outputs);
/* Runs the step. */
void ps_session_flush(session *run);
/* Adds and runs. */
void ps_session_step(session *run, int32_t slot, int32_t n_rows, int32_t n_outputs);

static inline void ps_session_save(ps_span *span, int32_t position, int32_t snapshot)
{
    span->state.save_position = position;
    span->state.save_to = snapshot;
}

/* The stages of plan/state.h. */
void ps_session_run_drafts(session *run);
void ps_session_run_snapshots(session *run);

/* The sizes of the sliding_text. */
text ps_session_sliding_shape(int32_t window);
void ps_session_run_recycled(session *run);

/* For a plan that pools: some lengths of each text, one to a step, and then together. */
void ps_session_pool_alone(session *run);
void ps_session_pool_ragged(session *run);
/* Those steps, and also batches and cut prompts. */
ps_status ps_session_check_pooling(session *run);

#endif
