/* The decoders, run as a chain that takes one token at a time. Every link passes on valid UTF-8,
 * unless one token's own bytes are wanted. */
#include <ctype.h>
#include <stdlib.h>

#include "text/tokenizer/pipeline.h"

typedef struct {
    ps_buffer held;    /* bytes whose text isn't settled yet */
    ps_buffer output;  /* what the next decoder is reading */
    bool has_started;  /* the text's beginning has passed */
    size_t n_stripped; /* characters */
} decoder_state;

struct ps_detokenizer {
    const ps_tokenizer *tokenizer;
    bool skip_special;
    bool is_plain_text;     /* the token that is being pushed */
    bool keeps_bytes;       /* passes on bytes that aren't valid UTF-8 as they are */
    decoder_state states[]; /* [n_decoders] */
};

ps_detokenizer *ps_detokenizer_create(const ps_tokenizer *tokenizer, bool continues_text,
                                      bool skip_special)
{
    ps_detokenizer *detokenizer =
        calloc(1, sizeof *detokenizer + tokenizer->n_decoders * sizeof(decoder_state));
    if (!detokenizer)
        return NULL;
    detokenizer->tokenizer = tokenizer;
    detokenizer->skip_special = skip_special;
    for (size_t i = 0; i < tokenizer->n_decoders; i++)
        detokenizer->states[i].has_started = continues_text;
    return detokenizer;
}

void ps_detokenizer_destroy(ps_detokenizer *detokenizer)
{
    for (size_t i = 0; detokenizer && i < detokenizer->tokenizer->n_decoders; i++) {
        ps_buffer_free(&detokenizer->states[i].held);
        ps_buffer_free(&detokenizer->states[i].output);
    }
    free(detokenizer);
}

static void replace(const ps_decoder *step, decoder_state *state, ps_slice token)
{
    const ps_slice from = step->from;
    for (const char *at; (at = memmem(token.data, token.size, from.data, from.size));) {
        ps_buffer_append(&state->output, token.data, at - token.data);
        if (state->has_started || !step->drop_in_first)
            ps_slice_append(&state->output, step->to);
        token = ps_slice_cut(token, at - token.data + from.size, token.size);
    }
    ps_slice_append(&state->output, token);
    state->has_started = true;
}

static void space_between(const ps_decoder *step, decoder_state *state, ps_slice token)
{
    if (state->has_started && step->from.data && ps_slice_starts_with(token, step->from))
        token = ps_slice_cut(token, step->from.size, token.size);
    else if (state->has_started)
        ps_buffer_append_text(&state->output, " ");
    ps_slice_append(&state->output, token);
    state->has_started = true;
}

static void strip(const ps_decoder *step, decoder_state *state, ps_slice token)
{
    for (; !state->has_started && state->n_stripped < step->count &&
           ps_slice_starts_with(token, step->from);
         state->n_stripped++)
        token = ps_slice_cut(token, step->from.size, token.size);
    state->has_started |= token.size > 0;
    ps_slice_append(&state->output, token);
}

/* A token with a character that stands for no byte, as an added token may have, is plain text. */
static void hold_byte_level(decoder_state *state, ps_slice token)
{
    ps_buffer *held = &state->held;
    const size_t n_earlier = held->size;
    for (size_t at = 0; at < token.size;) {
        const int byte = ps_byte_level_byte(ps_utf8_next(token, &at));
        if (byte < 0) {
            ps_buffer_truncate(held, n_earlier);
            ps_slice_append(held, token);
            break;
        }
        ps_buffer_append(held, &(unsigned char){byte}, 1);
    }
}

static void pass_whole_characters(decoder_state *state)
{
    ps_buffer *held = &state->held;
    const size_t n_unfinished = ps_utf8_append_repaired(&state->output, ps_slice_of_buffer(held));
    if (n_unfinished)
        memmove(held->data, held->data + held->size - n_unfinished, n_unfinished);
    ps_buffer_truncate(held, n_unfinished);
}

static bool hold_byte_token(decoder_state *state, ps_slice token)
{
    if (token.size != strlen("<0xFF>") || !ps_slice_starts_with(token, ps_slice_of("<0x")) ||
        !isxdigit((unsigned char)token.data[3]) || !isxdigit((unsigned char)token.data[4]) ||
        token.data[5] != '>')
        return false;
    ps_buffer_append(&state->held, &(unsigned char){strtol(token.data + 3, NULL, 16)}, 1);
    return true;
}

static void run_from(ps_detokenizer *detokenizer, size_t index, ps_slice token, ps_buffer *text);

/* Passes on what a decoder holds. In tokenizers, one fault in a run of byte tokens turns every
 * byte of the run into U+FFFD, which is why the whole run waits. */
static void release(ps_detokenizer *detokenizer, size_t index, ps_buffer *text)
{
    ps_buffer *buffer = &detokenizer->states[index].held;
    const ps_slice held = ps_slice_of_buffer(buffer);
    text->failed |= buffer->failed;
    if (!held.size)
        return;
    if (detokenizer->keeps_bytes || ps_utf8_valid_size(held) == held.size) {
        run_from(detokenizer, index + 1, held, text);
    } else {
        const bool is_run = detokenizer->tokenizer->decoders[index].kind == PS_DECODE_BYTE_FALLBACK;
        for (size_t i = 0; i < (is_run ? held.size : 1); i++)
            run_from(detokenizer, index + 1, ps_slice_of(PS_REPLACEMENT_CHARACTER), text);
    }
    ps_buffer_truncate(buffer, 0);
}

static void run_from(ps_detokenizer *detokenizer, size_t index, ps_slice token, ps_buffer *text)
{
    if (index == detokenizer->tokenizer->n_decoders) {
        ps_slice_append(text, token);
        return;
    }
    const ps_decoder *step = &detokenizer->tokenizer->decoders[index];
    decoder_state *state = &detokenizer->states[index];
    ps_buffer_truncate(&state->output, 0);
    switch (step->kind) {
    case PS_DECODE_REPLACE:
        if (detokenizer->is_plain_text)
            ps_slice_append(&state->output, token);
        else
            replace(step, state, token);
        break;
    case PS_DECODE_SPACE_BETWEEN:
        space_between(step, state, token);
        break;
    case PS_DECODE_BYTE_FALLBACK:
        if (hold_byte_token(state, token))
            return;
        release(detokenizer, index, text);
        ps_slice_append(&state->output, token);
        break;
    case PS_DECODE_BYTE_LEVEL:
        if (detokenizer->is_plain_text)
            ps_slice_append(&state->held, token);
        else
            hold_byte_level(state, token);
        if (!detokenizer->keeps_bytes)
            pass_whole_characters(state);
        break;
    case PS_DECODE_STRIP:
        strip(step, state, token);
        break;
    }
    text->failed |= state->output.failed || state->held.failed;
    run_from(detokenizer, index + 1, ps_slice_of_buffer(&state->output), text);
}

/* By its text, as in tokenizers, so not a special token that normalizing has changed. */
static bool is_special(const ps_added_tokens *added, ps_slice token)
{
    const int32_t index = ps_vocabulary_find(&added->spellings, token);
    return index >= 0 && added->tokens[index].special;
}

/* The data is NULL when the id has no token. */
static ps_slice spelling(const ps_tokenizer *tokenizer, int32_t id)
{
    if (id < 0 || id >= tokenizer->size)
        return (ps_slice){0};
    const ps_added_tokens *added = &tokenizer->added;
    const int32_t index = added->by_id[id] - 1;
    if (index < 0)
        return ps_vocabulary_token(&tokenizer->vocabulary, id);
    const bool normalized = added->tokens[index].normalized;
    return ps_vocabulary_token(normalized ? &added->normalized : &added->raw, index);
}

bool ps_tokenizer_is_special(const ps_tokenizer *tokenizer, int32_t id)
{
    const ps_slice token = spelling(tokenizer, id);
    return token.data && is_special(&tokenizer->added, token);
}

void ps_detokenizer_push(ps_detokenizer *detokenizer, int32_t id, ps_buffer *text)
{
    const ps_tokenizer *tokenizer = detokenizer->tokenizer;
    const ps_slice token = spelling(tokenizer, id);
    if (!token.data || (detokenizer->skip_special && is_special(&tokenizer->added, token)))
        return;
    detokenizer->is_plain_text = tokenizer->added.are_plain_text && tokenizer->added.by_id[id];
    run_from(detokenizer, 0, token, text);
}

void ps_detokenizer_finish(ps_detokenizer *detokenizer, ps_buffer *text)
{
    for (size_t i = 0; i < detokenizer->tokenizer->n_decoders; i++)
        release(detokenizer, i, text);
}

void ps_tokenizer_token_bytes(const ps_tokenizer *tokenizer, int32_t id, ps_buffer *bytes)
{
    ps_detokenizer *detokenizer =
        ps_detokenizer_create(tokenizer, /*continues_text=*/true, /*skip_special=*/false);
    if (!detokenizer) {
        bytes->failed = true;
        return;
    }
    detokenizer->keeps_bytes = true;
    ps_detokenizer_push(detokenizer, id, bytes);
    ps_detokenizer_finish(detokenizer, bytes);
    ps_detokenizer_destroy(detokenizer);
}
