/* The pre-tokenizers. Each hands its pieces to the next as it finds them, so no list is kept. */
#include "text/tokenizer/pipeline.h"

static ps_status run_from(ps_encoder *encoder, size_t step_index, ps_piece piece);

/* A split sees its text as a row of stretches, each a match or what lies between two. */
typedef struct {
    ps_encoder *encoder;
    size_t step_index;
    ps_piece whole;
    size_t start, end; /* of the piece that later stretches may still join */
    bool last_is_match;
} splitter;

static bool joins_last(ps_split_behavior behavior, bool last_is_match, bool is_match)
{
    switch (behavior) {
    case PS_SPLIT_MERGED_WITH_PREVIOUS:
        return is_match && !last_is_match;
    case PS_SPLIT_MERGED_WITH_NEXT:
        return !is_match && last_is_match;
    case PS_SPLIT_CONTIGUOUS:
        return is_match == last_is_match;
    default:
        return false;
    }
}

static ps_status pass_on(splitter *split)
{
    const ps_piece piece = ps_piece_cut(split->whole, split->start, split->end);
    split->start = split->end;
    return run_from(split->encoder, split->step_index + 1, piece);
}

static ps_status add_stretch(splitter *split, size_t end, bool is_match)
{
    const ps_pretokenizer *step = &split->encoder->tokenizer->pretokenizers[split->step_index];
    is_match ^= step->invert;
    if (!joins_last(step->behavior, split->last_is_match, is_match))
        PS_TRY(pass_on(split));
    split->end = end;
    split->last_is_match = is_match;
    if (is_match && step->behavior == PS_SPLIT_REMOVED)
        split->start = end;
    return PS_OK;
}

static ps_status run_split(ps_encoder *encoder, size_t step_index, ps_piece piece)
{
    const ps_pattern *pattern = &encoder->tokenizer->pretokenizers[step_index].pattern;
    ps_search *search = &encoder->searches[step_index];
    splitter split = {.encoder = encoder, .step_index = step_index, .whole = piece};
    PS_TRY(ps_search_start(search, pattern, piece.text, &encoder->budget, encoder->error));
    for (;;) {
        PS_TRY(ps_search_next(search, encoder->error));
        if (split.end < search->start)
            PS_TRY(add_stretch(&split, search->start, false));
        if (!search->found)
            return pass_on(&split);
        PS_TRY(add_stretch(&split, search->end, true));
    }
}

static void mark_spaces(const ps_pretokenizer *step, ps_piece piece, ps_buffer *out)
{
    ps_slice rest = piece.text;
    const bool wants_mark =
        step->prepend == PS_PREPEND_ALWAYS || (step->prepend == PS_PREPEND_FIRST && piece.is_first);
    if (wants_mark && rest.data[0] != ' ' && !ps_slice_starts_with(rest, step->mark))
        ps_slice_append(out, step->mark);
    for (const char *space; (space = memchr(rest.data, ' ', rest.size));) {
        ps_buffer_append(out, rest.data, space - rest.data);
        ps_slice_append(out, step->mark);
        rest = ps_slice_cut(rest, space - rest.data + 1, rest.size);
    }
    ps_slice_append(out, rest);
}

static void spell_bytes(ps_slice text, ps_buffer *out)
{
    for (size_t i = 0; i < text.size; i++)
        ps_utf8_append(out, ps_byte_level_code(text.data[i]));
}

static ps_status run_model(ps_encoder *encoder, ps_slice text)
{
    enum { STEPS_PER_BYTE = 16 }; /* which also bounds the number of ids */
    PS_TRY(ps_encoder_spend(encoder, STEPS_PER_BYTE * text.size));
    if (text.size >= INT32_MAX) /* the models count bytes in 32 bits */
        return PS_FAIL(encoder->error, PS_ERROR_ARGUMENT, "the text has a word of 2 GiB or more");
    switch (encoder->tokenizer->model) {
    case PS_TOKENIZER_BPE:
        return ps_bpe_encode(encoder, text);
    case PS_TOKENIZER_UNIGRAM:
        return ps_unigram_encode(encoder, text);
    default:
        return ps_wordpiece_encode(encoder, text);
    }
}

static ps_status run_from(ps_encoder *encoder, size_t step_index, ps_piece piece)
{
    if (!piece.text.size)
        return PS_OK;
    if (step_index == encoder->tokenizer->n_pretokenizers)
        return run_model(encoder, piece.text);
    PS_TRY(ps_encoder_spend(encoder, piece.text.size));
    const ps_pretokenizer *step = &encoder->tokenizer->pretokenizers[step_index];
    if (step->kind == PS_PRETOKENIZE_SPLIT)
        return run_split(encoder, step_index, piece);
    ps_buffer *rewritten = &encoder->rewritten[step_index];
    ps_buffer_truncate(rewritten, 0);
    if (step->kind == PS_PRETOKENIZE_MARK_SPACES)
        mark_spaces(step, piece, rewritten);
    else
        spell_bytes(piece.text, rewritten);
    if (rewritten->failed)
        return PS_FAIL_MEMORY(encoder->error);
    piece.text = ps_slice_of_buffer(rewritten);
    return run_from(encoder, step_index + 1, piece);
}

ps_status ps_pretokenize(ps_encoder *encoder, ps_piece piece)
{
    return run_from(encoder, 0, piece);
}
