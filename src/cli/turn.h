/* What `generate` and `run` share: from a user's text to the model's reply. */
#ifndef PS_CLI_TURN_H
#define PS_CLI_TURN_H

#include <signal.h>

#include "base/json.h"
#include "base/settings.h"
#include "engine/routing.h"

/* A token with the model's log-probability of it, and the likeliest tokens in its place. */
typedef struct {
    int32_t token;
    float logprob;
    int32_t n_top;
    ps_token_logprob top[PS_MAX_TOP_LOGPROBS];
} ps_turn_token;

typedef struct {
    ps_turn_token *items;
    size_t count, capacity;
} ps_turn_tokens;

/* Starts as {0}. */
typedef struct {
    int32_t *prompt;
    size_t n_prompt, n_cached;
    int32_t n_drafted, n_drafts_accepted;
    ps_turn_tokens prompt_scores; /* from its second token on, when the settings ask for them */
    uint64_t seed;
    ps_route_choice sampler;

    ps_buffer text;
    ps_buffer reasoning; /* gpt-oss's; that of other models stays in the text, between its tags */
    ps_turn_tokens tokens;
    ps_finish finish; /* PS_FINISH_NONE when interrupted */

    double prompt_seconds; /* until the first token */
    double decode_seconds; /* from then to the last */
} ps_turn;

/* Starts a conversation: an array with the settings' system message, if any. It is NULL for a model
 * that gets raw text, by --raw or, with a notice, for want of a chat template. */
ps_status ps_messages_start(const ps_engine *engine, const ps_settings *settings,
                            json_object **messages, ps_error *error);
void ps_messages_add(json_object *messages, const char *role, const ps_buffer *content);

/* Sets the turn's prompt: the conversation, to which `text` is added as the user's turn, or with
 * NULL `messages` just the text. */
ps_status ps_turn_encode(const ps_engine *engine, json_object *messages, const ps_buffer *text,
                         ps_turn *turn, ps_error *error);

typedef struct {
    bool is_chat;
    bool print;                               /* streams the text, and `reasoning` to stderr */
    const volatile sig_atomic_t *interrupted; /* ends the reply once it is set; may be NULL */
} ps_turn_options;

/* Runs the turn's prompt with the engine's defaults. */
ps_status ps_turn_generate(ps_engine *engine, const ps_turn_options *options, ps_turn *turn,
                           ps_error *error);
void ps_turn_free(ps_turn *turn);

/* Tokens a second, or 0. The first token of a reply comes with the prompt, and isn't counted. */
double ps_turn_prompt_rate(const ps_turn *turn);
double ps_turn_decode_rate(const ps_turn *turn);
/* Logs one line of counts and speeds. */
void ps_turn_log_summary(const ps_turn *turn, const ps_engine *engine, const ps_settings *settings);

#endif
