/* Added tokens, which are cut out of a text before the model sees it. */
#include <stdlib.h>

#include "text/tokenizer/pipeline.h"

ps_status ps_added_add(ps_added_tokens *added, ps_slice spelling, ps_added_token token,
                       ps_error *error)
{
    int32_t index = ps_vocabulary_find(&added->spellings, spelling);
    if (index >= 0) {
        token.id = added->tokens[index].id;
    } else {
        index = added->spellings.size;
        if (!ps_array_reserve(&added->tokens, &added->capacity, index + 1, sizeof token))
            return PS_FAIL_MEMORY(error);
        PS_TRY(ps_vocabulary_add(&added->spellings, spelling, index, error));
    }
    added->tokens[index] = token;
    return PS_OK;
}

static ps_status add_sought_text(ps_tokenizer *tokenizer, int32_t index, ps_budget *budget,
                                 ps_error *error)
{
    ps_added_tokens *added = &tokenizer->added;
    ps_piece piece = {.text = ps_vocabulary_token(&added->spellings, index)};
    if (!added->tokens[index].normalized)
        return ps_vocabulary_add(&added->raw, piece.text, index, error);
    ps_buffer storage = {0};
    ps_status status = ps_normalize(tokenizer, &piece, &storage, budget, error);
    if (status == PS_OK)
        status = ps_vocabulary_add(&added->normalized, piece.text, index, error);
    ps_buffer_free(&storage);
    return status;
}

ps_status ps_added_prepare(ps_tokenizer *tokenizer, ps_error *error)
{
    ps_added_tokens *added = &tokenizer->added;
    added->by_id = calloc(tokenizer->size, sizeof *added->by_id);
    if (!added->by_id)
        return PS_FAIL_MEMORY(error);
    ps_budget budget = ps_budget_for(added->spellings.bytes.size);
    for (int32_t index = 0; index < added->spellings.size; index++) {
        added->by_id[added->tokens[index].id] = index + 1;
        PS_TRY(add_sought_text(tokenizer, index, &budget, error));
    }
    PS_TRY(ps_prefix_index_build(&added->raw_index, &added->raw, error));
    PS_TRY(ps_prefix_index_build(&added->normalized_index, &added->normalized, error));
    return ps_pattern_compile(&added->word_character, ps_slice_of("[" PS_WORD_CLASS "]"), error);
}

void ps_added_free(ps_added_tokens *added)
{
    free(added->tokens);
    free(added->by_id);
    ps_vocabulary_free(&added->spellings);
    ps_vocabulary_free(&added->raw);
    ps_vocabulary_free(&added->normalized);
    ps_prefix_index_free(&added->raw_index);
    ps_prefix_index_free(&added->normalized_index);
    ps_pattern_free(&added->word_character);
}

typedef struct {
    int32_t index; /* -1 for none */
    size_t start, end;
} occurrence;

/* Moves `found` to the leftmost token after it, and the longest of those. */
static ps_status find_token(ps_encoder *encoder, const ps_prefix_index *sought, ps_slice text,
                            occurrence *found)
{
    found->index = -1;
    for (size_t start = found->end; start < text.size && found->index < 0; start++) {
        const ps_slice rest = ps_slice_cut(text, start, text.size);
        ps_prefix_search search = {0};
        for (int32_t index; (index = ps_prefix_next(sought, rest, &search)) >= 0;)
            *found = (occurrence){index, start, start + search.size};
        PS_TRY(ps_encoder_pay_for(encoder, &search));
    }
    return PS_OK;
}

static ps_status touches_word(ps_encoder *encoder, ps_slice text, occurrence found, bool *touches)
{
    size_t after = found.end;
    if (after < text.size)
        ps_utf8_next(text, &after);
    const size_t before = found.start ? ps_utf8_previous(text, found.start) : 0;
    const ps_slice neighbours[] = {ps_slice_cut(text, before, found.start),
                                   ps_slice_cut(text, found.end, after)};
    ps_search *search = &encoder->word_search;
    for (size_t i = 0; i < PS_COUNT(neighbours); i++) {
        PS_TRY(ps_search_start(search, &encoder->tokenizer->added.word_character, neighbours[i],
                               &encoder->budget, encoder->error));
        PS_TRY(ps_search_next(search, encoder->error));
        *touches |= search->found;
    }
    return PS_OK;
}

/* Emits the sought tokens, and gives the text between them to `next_stage`. */
static ps_status cut_tokens(ps_encoder *encoder, const ps_prefix_index *sought, ps_piece piece,
                            ps_status (*next_stage)(ps_encoder *, ps_piece))
{
    const ps_slice text = piece.text;
    size_t done = 0; /* past the search, when a token has taken the white space after it */
    for (occurrence found = {0};;) {
        PS_TRY(find_token(encoder, sought, text, &found));
        if (found.index < 0)
            break;
        const ps_added_token *token = &encoder->tokenizer->added.tokens[found.index];
        bool is_inside_word = false;
        if (token->single_word)
            PS_TRY(touches_word(encoder, text, found, &is_inside_word));
        if (is_inside_word)
            continue;
        size_t start = found.start, end = found.end;
        if (token->strip_left)
            start = done + ps_unicode_trim_space(ps_slice_cut(text, done, PS_MAX(start, done)));
        if (token->strip_right)
            end = ps_unicode_skip_space(text, PS_MAX(end, done));
        if (done < start)
            PS_TRY(next_stage(encoder, ps_piece_cut(piece, done, start)));
        if (start < end)
            ps_encoder_emit(encoder, token->id);
        done = end;
    }
    return done < text.size ? next_stage(encoder, ps_piece_cut(piece, done, text.size)) : PS_OK;
}

static ps_status normalize_and_encode(ps_encoder *encoder, ps_piece piece)
{
    const ps_tokenizer *tokenizer = encoder->tokenizer;
    ps_buffer storage = {0};
    ps_status status = ps_normalize(tokenizer, &piece, &storage, &encoder->budget, encoder->error);
    if (status == PS_OK)
        status = cut_tokens(encoder, &tokenizer->added.normalized_index, piece, ps_pretokenize);
    ps_buffer_free(&storage);
    return status;
}

ps_status ps_added_encode(ps_encoder *encoder, ps_slice text)
{
    return cut_tokens(encoder, &encoder->tokenizer->added.raw_index, (ps_piece){text, true},
                      normalize_and_encode);
}
