/* One request from its submission to its last event. */
#ifndef PS_ENGINE_SEQUENCE_H
#define PS_ENGINE_SEQUENCE_H

#include <sys/queue.h>

#include "cache/cache.h"
#include "engine/defaults.h"

enum { PS_NO_SLOT = -1 };

/* Row p takes tokens[p], and the last known row's output is the next token. So
 *
 *     table.n_committed <= n_scheduled <= n_known + 1
 *
 * where the rows between the first two are in flight, and the extra one takes a token that is
 * still on the device. */
typedef struct ps_sequence {
    /* From the request */
    ps_request_id id;
    void *user;
    ps_sampling sampling;
    const ps_stop_ids *stop_ids; /* NULL when they are ignored */
    bool use_prefix_cache;
    int32_t n_prompt;
    int32_t max_length; /* prompt and reply together */

    /* The tokens so far, and their text */
    int32_t *tokens; /* [max_length] */
    int32_t n_known;
    ps_detokenizer *detokenizer; /* NULL for a model without a tokenizer */

    /* The scheduler's */
    TAILQ_ENTRY(ps_sequence) link;
    int32_t slot; /* PS_NO_SLOT while it waits */
    ps_page_table table;
    int32_t n_scheduled;   /* rows that are computed or in flight */
    int32_t n_prompt_rows; /* rows of the prompt kind; the rest are generated rows */
    int32_t n_cached;      /* prompt tokens found in the cache when it first ran */
    bool was_preempted;
} ps_sequence;

/* Takes a normalised request, and allocates all that its steps need. Borrows the stop ids and the
 * tokenizer, which may be NULL. NULL without memory. */
ps_sequence *ps_sequence_create(const ps_request *request, ps_request_id id,
                                const ps_stop_ids *stop_ids, const ps_tokenizer *tokenizer);
void ps_sequence_destroy(ps_sequence *sequence);

/* Takes the next token, or NULL at the end of a prompt that wants none. Gives its event, so far
 * without text. */
ps_event ps_sequence_advance(ps_sequence *sequence, const ps_sampled *sampled);
/* Appends the text of the event that ps_sequence_advance last gave. */
void ps_sequence_append_text(ps_sequence *sequence, const ps_event *event, ps_buffer *text);

#endif
