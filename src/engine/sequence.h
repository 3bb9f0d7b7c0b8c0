/* One request from its submission to its last event. */
#ifndef PS_ENGINE_SEQUENCE_H
#define PS_ENGINE_SEQUENCE_H

#include <sys/queue.h>

#include "cache/cache.h"
#include "engine/lookup.h"
#include "engine/saving.h"
#include "engine/token_sets.h"

enum { PS_NO_SLOT = -1 };

/* A sequence's part in speculation. Counts of rows assume that the drafts in flight will stand. */
typedef struct {
    int32_t n_in_flight;                /* drafts of its latest span, until that completes */
    int32_t n_tentative;                /* rows that its state has yet to take in */
    int32_t n_read;                     /* the drafter's next row, by its token's position */
    int32_t last_page_index, last_page; /* where that last wrote; the page may be PS_NONE */
    int32_t n_waited;                   /* steps for which a draft model has been far behind */
    ps_lookup lookup;
    ps_record record;
    int32_t n_drafted, n_accepted;
} ps_drafting;

/* Row p takes tokens[p], and the last known row's output is the next token. The rows from
 * table.n_committed to n_scheduled are in flight. Those from n_known on take drafts, or tokens that
 * are still on the device, and `tokens` has what their spans were given. */
typedef struct ps_sequence {
    /* From the request */
    ps_request_id id;
    void *user;
    ps_sampling sampling;
    const ps_stop_ids *stop_ids; /* NULL when they are ignored */
    bool use_prefix_cache;
    int32_t n_prompt;
    int32_t max_length; /* prompt and reply together */
    bool pools;         /* its one output is a vector, of its last row */
    int32_t second_segment;

    /* What its outputs need */
    ps_draw draw;           /* of a token of the reply; it points to the three below */
    float *bias;            /* [vocab_size], or NULL */
    ps_token_set *breakers; /* NULL without DRY */
    ps_token_set *mask;     /* NULL without a hook */
    ps_mask_fn *fill_mask;
    int32_t vocab_size;
    int32_t mask_position; /* of the token that the mask was filled for; 0 before the first */
    bool mask_is_empty;

    /* Scoring the prompt: row p gives the log-probability of tokens[p + 1] */
    int32_t n_rows_to_score; /* 0, or all of the prompt's but the last */
    int32_t n_rows_scored;   /* and reported */
    int32_t n_prompt_top;

    /* The tokens so far, and their text */
    int32_t *tokens; /* [max_length] */
    int32_t n_known;
    ps_detokenizer *detokenizer; /* NULL for a model without a tokenizer */

    /* The scheduler's */
    TAILQ_ENTRY(ps_sequence) link;
    int32_t slot; /* PS_NO_SLOT while it waits */
    ps_page_table table;
    ps_save_points save_points; /* all 0 unless it saves snapshots */
    int32_t n_scheduled;        /* rows that are computed or in flight */
    int32_t n_prompt_rows;      /* rows of the prompt kind; the rest are generated rows */
    int32_t n_cached;           /* prompt tokens found in the cache when it first ran */
    int64_t last_prompt_step;   /* the latest that holds a chunk of its prompt */
    bool was_preempted;
    ps_drafting drafting;
} ps_sequence;

/* Takes a normalised request, and allocates all that its steps need. Borrows `sets` and what that
 * borrows. `looks_up` is for drafts from its own tokens. NULL without memory. */
ps_sequence *ps_sequence_create(const ps_request *request, ps_request_id id, ps_route route,
                                ps_token_sets *sets, bool looks_up);
/* For a plan that pools. Reads only the request's prompt, user and use_prefix_cache. */
ps_sequence *ps_sequence_create_pooled(const ps_request *request, ps_request_id id,
                                       int32_t second_segment);
void ps_sequence_destroy(ps_sequence *sequence);

/* The first row whose logits are still needed, so that no cached page may stand in for it. */
int32_t ps_sequence_first_output_row(const ps_sequence *sequence);
/* The most known rows that its next span may hold, with room for `n_outputs`. A span either scores
 * the prompt or ends in a draw, never both. */
int32_t ps_sequence_rows_for_outputs(const ps_sequence *sequence, int32_t n_outputs);
/* Sets n_outputs, sampling and draw of a span that has its rows. A row that takes a token in flight
 * is left without its mask. */
void ps_sequence_plan_outputs(ps_sequence *sequence, ps_span *span);
/* The mask for the token after the known ones, from the hook. NULL without a hook, and for an empty
 * mask, whose draw then ends the sequence. */
const ps_token_set *ps_sequence_mask(ps_sequence *sequence);

/* Takes the outputs of a span with targets. Gives their event, which points into both arrays. */
ps_event ps_sequence_score(ps_sequence *sequence, const ps_sampled *outputs, int32_t n_outputs,
                           ps_prompt_logprob *scores);
/* Takes the next token, or NULL when the last known row had no output. Gives its event, which
 * points into `sampled` and is so far without text. A pooled output's token only says, by being
 * negative, that the vector isn't finite. */
ps_event ps_sequence_advance(ps_sequence *sequence, const ps_sampled *sampled);
/* Appends the text of the sequence's latest event. */
void ps_sequence_append_text(ps_sequence *sequence, const ps_event *event, ps_buffer *text);

#endif
