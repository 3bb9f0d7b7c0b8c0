/* What OpenAI's two kinds of completion and llama-server's write alike. */
#ifndef PS_SERVER_OPENAI_REPLY_H
#define PS_SERVER_OPENAI_REPLY_H

#include "server/json_writer.h"
#include "server/openai/request.h"

/* Frees a buffer that went into `out`, which fails if it did. */
void ps_reply_free_scratch(ps_buffer *out, ps_buffer *scratch);
/* Appends the text of some ids, special tokens included. Without a tokenizer no token has any. */
void ps_reply_decode(const ps_tokenizer *tokenizer, ps_prompt ids, ps_buffer *text);
/* Replaces `bytes` with those of one token, likewise. */
void ps_reply_spell(const ps_tokenizer *tokenizer, int32_t id, ps_buffer *bytes);
/* Appends the text of the choice's blocks of one kind, and that of an update's deltas. */
void ps_reply_join_blocks(const ps_choice *choice, ps_piece_kind kind, ps_buffer *text);
void ps_reply_join_deltas(const ps_update *update, ps_buffer *text);

/* Some of a choice's tokens. */
typedef struct {
    const ps_scored_token *first;
    size_t count;
} ps_token_run;

ps_token_run ps_reply_all_tokens(const ps_choice *choice);
/* The one that an update added, or none. */
ps_token_run ps_reply_new_tokens(const ps_choice *choice, const ps_update *update);

/* These write members of the object that is open in exchange->out. */

/* id, object, created and model. */
void ps_reply_write_head(ps_exchange *exchange, const char *id_prefix, const char *object);
/* null until the choice has ended. */
void ps_reply_write_finish_reason(ps_buffer *out, ps_end end);
void ps_reply_write_usage(ps_exchange *exchange);
void ps_reply_write_timings(ps_buffer *out, const ps_choice *choice);
void ps_reply_write_ids(ps_buffer *out, const char *key, ps_token_run tokens);
void ps_reply_write_prompt_ids(ps_buffer *out, const char *key, ps_prompt prompt);
void ps_reply_write_bytes(ps_buffer *out, const char *key, const ps_buffer *bytes);
/* A list of {id, token, bytes, logprob, top_logprobs}. */
void ps_reply_write_scores(ps_exchange *exchange, const char *key, ps_token_run tokens,
                           const ps_reply_extras *extras);

/* Ends a chunk's frame, with the usage and timings that were asked for. */
void ps_reply_end_chunk(ps_exchange *exchange, const ps_choice *choice, bool is_last,
                        const ps_reply_extras *extras);
/* The usage chunk if it was asked for, and [DONE]. */
void ps_reply_end_stream(ps_exchange *exchange, const char *id_prefix, const char *object,
                         const ps_reply_extras *extras);
/* A route's `keep_alive`: a comment frame. */
void ps_reply_keep_alive(ps_exchange *exchange);

#endif
