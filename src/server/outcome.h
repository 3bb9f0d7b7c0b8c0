/* The one event stream that every protocol is translated from, and its sum so far. */
#ifndef PS_SERVER_OUTCOME_H
#define PS_SERVER_OUTCOME_H

#include "server/task.h"

enum { PS_CALL_ID_SIZE = 25 };

/* A run of reasoning or of text, or one tool call. */
typedef struct {
    ps_piece_kind kind; /* never PS_PIECE_ARGUMENTS */
    ps_buffer text;     /* of a call: its arguments */
    /* Of a call */
    char *name;
    char id[PS_CALL_ID_SIZE]; /* random letters and digits, for a protocol to put its prefix on */
    int32_t call_index;       /* among the choice's calls */
} ps_block;

typedef struct {
    int32_t id;
    float logprob; /* finite */
    int32_t n_top;
    const ps_token_logprob *top;
} ps_scored_token;

typedef enum {
    PS_END_NONE,
    PS_END_TOKEN,  /* an end-of-sequence token, one of the task's stop_ids, or an input's end */
    PS_END_STOP,   /* one of the task's stops */
    PS_END_LENGTH, /* the token limit, or a full context */
    PS_END_CALLS,  /* PS_END_TOKEN, after tool calls */
} ps_end;

typedef struct {
    ps_block *blocks;
    size_t n_blocks, blocks_capacity;
    ps_scored_token *tokens; /* all that were generated, the one that ended it included */
    size_t n_tokens, tokens_capacity;
    /* With prompt_logprobs: [n_prompt], whole by the first update. The first has only its id. */
    ps_scored_token *prompt_scores;
    float *vector; /* of a task with inputs: [vector_size], whole once the choice has ended */
    int32_t n_prompt, n_cached, n_reasoning_tokens, n_calls;
    int32_t n_drafted, n_drafts_accepted;
    int32_t slot;
    double prompt_seconds, reply_seconds; /* from its start to its first token, and since then */
    ps_end end;
    ps_text stop; /* with PS_END_STOP */
} ps_choice;

/* The HTTP thread alone uses it. */
typedef struct {
    ps_choice *choices;
    int32_t n_choices;
    /* Sums over the choices, in which each prompt counts once. n_prompt includes n_cached. */
    int64_t n_prompt, n_cached, n_generated, n_reasoning_tokens;
    ps_arena memory;
} ps_outcome;

/* Text added to a block. Blocks grow in order: once one opens, those before it are complete. */
typedef struct {
    size_t block;
    bool opens; /* the block is new; if it is a call, the text may be empty */
    ps_text text;
} ps_delta;

/* What one step added to one choice. The outcome already holds it, and nothing later. */
typedef struct {
    int32_t choice;
    bool is_first;          /* of this choice */
    bool has_token;         /* the choice's last; not with a limit of 0 tokens, nor for an input */
    const ps_delta *deltas; /* possibly none, while text is held back */
    size_t n_deltas;
} ps_update;

#endif
