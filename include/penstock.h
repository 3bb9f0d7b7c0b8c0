/* Penstock's public C API. docs/c-api.md is its manual.
 *
 * A pointer is borrowed for the call and isn't NULL, unless a comment says otherwise. A call that
 * returns a ps_status fills in `error` when it fails. The library never prints or exits.
 *
 * A struct marked "Grows" may gain fields at its end; the others never change. Call a function
 * NAME_sized as NAME, without its last arguments: that adds the sizes which the program was built
 * with, so it goes on working with a newer library. An enum may gain values at its end. */
#ifndef PENSTOCK_H
#define PENSTOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PS_API __attribute__((visibility("default")))

/* ---- Errors ---- */

typedef enum {
    PS_OK = 0,
    PS_ERROR_ARGUMENT,    /* a setting or request is invalid */
    PS_ERROR_FILE,        /* a file can't be read or written */
    PS_ERROR_FORMAT,      /* a file's content is malformed or inconsistent */
    PS_ERROR_UNSUPPORTED, /* valid, but not implemented */
    PS_ERROR_MEMORY,
    PS_ERROR_NETWORK,
    PS_ERROR_DEVICE,
    PS_ERROR_CONTEXT, /* the prompt doesn't fit the context */
} ps_status;

/* Filled in by a call that fails. The message is one line that names the cause. */
typedef struct {
    ps_status code;
    char message[1024];
} ps_error;

/* ---- Settings ---- */

/* What to load and how. An engine needs them only while it is being created. */
typedef struct ps_settings ps_settings;

/* Every setting at its default, or NULL without memory. docs/settings.md lists the names. */
PS_API ps_settings *ps_settings_create(void);
/* Accepts NULL. */
PS_API void ps_settings_destroy(ps_settings *settings);
/* Sets one setting from text, as its flag would: ps_settings_set(s, "device", "cpu", &error). */
PS_API ps_status ps_settings_set(ps_settings *settings, const char *name, const char *value,
                                 ps_error *error);

/* Receives one line, without a newline. */
typedef void ps_log_fn(void *user, const char *line);

/* Sends notices (the device chosen, an ignored variable) to `log`. By default they are dropped.
 * `user` must outlive the engines that are created with these settings. */
PS_API void ps_settings_set_log(ps_settings *settings, ps_log_fn *log, void *user);
/* Applies PENSTOCK_* and HF_* variables. An invalid one is logged and ignored. */
PS_API ps_status ps_settings_read_environment(ps_settings *settings, ps_error *error);

/* ---- The engine ---- */

/* One loaded model with its cache and scheduler. Use it from one thread at a time. A process may
 * hold several, and use them from different threads at once. */
typedef struct ps_engine ps_engine;

/* Loads the "model" setting: a folder, a GGUF file, or a hub name that is downloaded on first use.
 * After a failure *engine is NULL. */
PS_API ps_status ps_engine_create(const ps_settings *settings, ps_engine **engine, ps_error *error);
/* Drops unfinished requests. Accepts NULL. */
PS_API void ps_engine_destroy(ps_engine *engine);

/* The device in words, such as "cuda (NVIDIA H100 80GB HBM3)". It lasts as long as the engine. */
PS_API const char *ps_engine_device(const ps_engine *engine);
/* The most tokens that one request may hold, prompt and reply together. */
PS_API int32_t ps_engine_context_size(const ps_engine *engine);
/* The model's token ids are from 0 to one less than this. */
PS_API int32_t ps_engine_vocab_size(const ps_engine *engine);

/* ---- Prompts ---- */

/* Turns text into ids, with the tokens that the tokenizer adds by itself (BOS). free() the ids. */
PS_API ps_status ps_engine_encode(const ps_engine *engine, const char *text, size_t size,
                                  int32_t **ids, size_t *n_ids, ps_error *error);
/* Also true of a template that is broken: ps_engine_encode_chat then says how. */
PS_API bool ps_engine_has_chat_template(const ps_engine *engine);
/* Renders a JSON array of {"role", "content"} objects with the model's chat template, opens the
 * assistant's turn and returns the ids. free() them. */
PS_API ps_status ps_engine_encode_chat(const ps_engine *engine, const char *messages_json,
                                       int32_t **ids, size_t *n_ids, ps_error *error);

/* ---- Requests ---- */

/* The sampler's stages. docs/sampling.md defines each. Grows. */
typedef struct {
    float repeat_penalty; /* off at 1 */
    float frequency_penalty, presence_penalty;
    int32_t repeat_last_n; /* how many tokens these three look back; -1: all; 0: off */

    float dry_multiplier; /* off at 0 */
    float dry_base;       /* off below 1 */
    int32_t dry_allowed_length;
    int32_t dry_penalty_last_n; /* -1: all; 0: off */

    float top_n_sigma;     /* off at 0 or below */
    int32_t top_k;         /* off at 0 or below, and at or above the vocabulary */
    float typical_p;       /* off at 1 */
    float top_p;           /* off at 1 */
    float min_p;           /* off at 0 */
    float xtc_probability; /* off at 0 */
    float xtc_threshold;   /* off above 0.5 */

    float temperature;      /* 0 is greedy */
    bool temperature_first; /* before top_n_sigma, as in transformers and vLLM */

    uint64_t seed;
    int32_t choice;  /* tells apart several replies to one prompt and seed; 0 for the first */
    int32_t padding; /* unused */
} ps_sampling;

/* Every stage off: a draw from the model's own distribution. */
static inline ps_sampling ps_sampling_neutral(void)
{
    const ps_sampling neutral = {1, 0, 0, 64, 0,    1.75f, 2,     -1, 0, 0,
                                 1, 1, 0, 0,  0.1f, 1,     false, 0,  0, 0};
    return neutral;
}

enum { PS_MAX_TOP_LOGPROBS = 20 };

typedef struct {
    int32_t token;
    float logprob;
} ps_token_logprob;

typedef struct {
    int32_t token;
    float bias; /* added to the token's logit; -INFINITY bans it */
} ps_logit_bias;

/* A set of tokens: bit t % 32 of word t / 32, in as many words as the vocabulary needs. */
typedef uint32_t ps_token_set;

/* Adds the tokens that may come next to `allowed`, which starts empty. ps_engine_step calls it once
 * before each draw, with the token drawn before, or -1 for the first. It must not submit, cancel
 * or step. */
typedef void ps_mask_fn(void *user, int32_t previous_token, ps_token_set *allowed);

/* Start from ps_engine_default_request. Grows. */
typedef struct {
    ps_sampling sampling;

    const int32_t *prompt;
    size_t n_prompt;
    int32_t max_tokens; /* negative: until the context is full */
    bool ignore_eos;
    bool use_prefix_cache;
    bool starts_text; /* the reply is a text of its own, as in a chat, not the prompt continued */
    void *user;       /* returned with the request's events, and given to `mask` */

    const ps_logit_bias *biases; /* those of one token add up */
    size_t n_biases;
    const char *const *dry_breakers; /* a token whose text contains one ends a repetition */
    size_t n_dry_breakers;

    int32_t n_top;        /* alternatives to each token of the reply; up to PS_MAX_TOP_LOGPROBS */
    bool prompt_logprobs; /* also report each token of the prompt but the first */
    int32_t n_prompt_top; /* alternatives to each of those */

    ps_mask_fn *mask; /* or NULL */
} ps_request;

PS_API void ps_engine_default_request_sized(const ps_engine *engine, ps_request *request,
                                            size_t request_size, size_t sampling_size);
/* A request with the engine's defaults: its settings, else the model's generation_config.json,
 * else llama.cpp's values. Without a "seed" setting the seed is random. The biases and breakers
 * that it points to are the engine's. */
static inline ps_request ps_engine_default_request(const ps_engine *engine)
{
    ps_request request;
    ps_engine_default_request_sized(engine, &request, sizeof request, sizeof request.sampling);
    return request;
}

/* From 1 up, in each engine. */
typedef uint64_t ps_request_id;

/* Validates the request and queues it, with copies of its arrays and strings. */
PS_API ps_status ps_engine_submit_sized(ps_engine *engine, const ps_request *request,
                                        ps_request_id *id, ps_error *error, size_t request_size,
                                        size_t sampling_size);
#define ps_engine_submit(...)                                                                      \
    ps_engine_submit_sized(__VA_ARGS__, sizeof(ps_request), sizeof(ps_sampling))
/* Ends a request without another event. An id that has finished is ignored. */
PS_API void ps_engine_cancel(ps_engine *engine, ps_request_id id);

/* ---- Steps and their events ---- */

typedef enum {
    PS_FINISH_NONE = 0,
    PS_FINISH_STOP,   /* an end-of-sequence token */
    PS_FINISH_LENGTH, /* max_tokens, or a full context */
    PS_FINISH_ERROR,  /* logits that aren't finite, an empty mask, or no memory for the text */
} ps_finish;

/* How likely the model finds a token of the prompt, after those before it. */
typedef struct {
    int32_t position; /* in the prompt; from 1 */
    int32_t token;
    float logprob;
    int32_t n_top;
    const ps_token_logprob *top; /* the likeliest tokens in that place, best first */
} ps_prompt_logprob;

/* What a step did for one request. Grows. */
typedef struct {
    ps_request_id request;
    void *user;
    int32_t token;    /* -1 in an event that carries none */
    float logprob;    /* the model's own, before any sampler stage */
    const char *text; /* whole UTF-8 characters, possibly none; not terminated */
    size_t text_size;
    const ps_token_logprob *top; /* the model's likeliest tokens in that place, best first */
    int32_t n_top;

    /* The prompt's next few. Each position comes once, in order, and before the reply. */
    const ps_prompt_logprob *prompt_logprobs;
    int32_t n_prompt_logprobs;

    int32_t n_cached;  /* prompt tokens that came from the prefix cache */
    ps_finish finish;  /* set in the request's last event */
    const char *error; /* why, with PS_FINISH_ERROR: a constant line of text; else NULL */

    /* So far: the tokens that speculation has guessed for the request, and the right ones. */
    int32_t n_drafted, n_drafts_accepted;
} ps_event;

/* True while any request is unfinished. */
PS_API bool ps_engine_busy(const ps_engine *engine);
/* Advances every request that fits in one step. The events stay valid until the next step. There
 * may be none, and with speculation a request may have several in a row, each with one token. A
 * failure here is the device's, and lasts. */
PS_API ps_status ps_engine_step_sized(ps_engine *engine, const ps_event **events, size_t *n_events,
                                      ps_error *error, size_t event_size);
#define ps_engine_step(...) ps_engine_step_sized(__VA_ARGS__, sizeof(ps_event))

/* ---- Embeddings and reranking ---- */

/* What a model does, which follows from its files and the "pooling" setting. The calls of the
 * other two uses fail with PS_ERROR_UNSUPPORTED. */
typedef enum { PS_USE_GENERATE, PS_USE_EMBED, PS_USE_RERANK } ps_use;

PS_API ps_use ps_engine_use(const ps_engine *engine);
/* The numbers in a whole vector, or 0 for a model that doesn't embed. */
PS_API int32_t ps_engine_embedding_size(const ps_engine *engine);
/* The text of one of the checkpoint's prompts, such as "query". It lasts as long as the engine. */
PS_API ps_status ps_engine_find_prompt(const ps_engine *engine, const char *name,
                                       const char **prompt, ps_error *error);

/* Zeroed, it takes the checkpoint's default prompt and refuses what is too long. Grows. */
typedef struct {
    const char *prompt; /* goes before the text or the query; NULL for the default, if any */
    bool truncate;      /* the texts lose their ends, the longer one first, until they fit */
    int32_t max_tokens; /* above 0, a limit below the context */
} ps_input_options;

/* The tokens of a text, or of a query and a document. Zero one that you fill yourself. Grows. */
typedef struct {
    int32_t *ids;
    size_t n_ids;
    size_t second_segment; /* above 0, where the tokens of an encoder's second type start */
    size_t n_dropped;      /* how many were cut off */
} ps_input;

/* These two add the model's special tokens. free() the ids. After PS_ERROR_CONTEXT there are none,
 * and n_ids says how many there would be. */
PS_API ps_status ps_engine_encode_input_sized(const ps_engine *engine, const char *text,
                                              size_t size, const ps_input_options *options,
                                              ps_input *input, ps_error *error, size_t options_size,
                                              size_t input_size);
#define ps_engine_encode_input(...)                                                                \
    ps_engine_encode_input_sized(__VA_ARGS__, sizeof(ps_input_options), sizeof(ps_input))
PS_API ps_status ps_engine_encode_pair_sized(const ps_engine *engine, const char *query,
                                             size_t query_size, const char *document,
                                             size_t document_size, const ps_input_options *options,
                                             ps_input *input, ps_error *error, size_t options_size,
                                             size_t input_size);
#define ps_engine_encode_pair(...)                                                                 \
    ps_engine_encode_pair_sized(__VA_ARGS__, sizeof(ps_input_options), sizeof(ps_input))

/* These two run all inputs, as many in a step as fit, and return when they are done. A result
 * doesn't depend on the other inputs.
 *
 * `vectors` is [n_inputs, size], and gets the first `size` numbers of each vector. `normalize`
 * scales those to a length of 1. */
PS_API ps_status ps_engine_embed_sized(ps_engine *engine, const ps_input *inputs, size_t n_inputs,
                                       int32_t size, bool normalize, float *vectors,
                                       ps_error *error, size_t input_size);
#define ps_engine_embed(...) ps_engine_embed_sized(__VA_ARGS__, sizeof(ps_input))
/* `scores` is [n_pairs]. A higher one means a more relevant document. */
PS_API ps_status ps_engine_rerank_sized(ps_engine *engine, const ps_input *pairs, size_t n_pairs,
                                        float *scores, ps_error *error, size_t input_size);
#define ps_engine_rerank(...) ps_engine_rerank_sized(__VA_ARGS__, sizeof(ps_input))

#ifdef __cplusplus
}
#endif

#endif
