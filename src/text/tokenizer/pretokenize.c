/* The pre-tokenizers. Each hands its pieces to the next as it finds them, so no list is kept. */
#include "text/tokenizer/pipeline.h"

static ps_status run_from(ps_encoding *encoding, size_t step_index, ps_piece piece);

/* A split sees its text as a row of stretches, each a match or what lies between two. */
typedef struct {
    ps_encoding *encoding;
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
    return run_from(split->encoding, split->step_index + 1, piece);
}

static ps_status add_stretch(splitter *split, size_t end, bool is_match)
{
    const ps_pretokenizer *step = &split->encoding->tokenizer->pretokenizers[split->step_index];
    is_match ^= step->invert;
    if (!joins_last(step->behavior, split->last_is_match, is_match))
        PS_TRY(pass_on(split));
    split->end = end;
    split->last_is_match = is_match;
    if (is_match && step->behavior == PS_SPLIT_REMOVED)
        split->start = end;
    return PS_OK;
}

static ps_status run_split(ps_encoding *encoding, size_t step_index, ps_piece piece)
{
    const ps_pattern *pattern = &encoding->tokenizer->pretokenizers[step_index].pattern;
    ps_matcher *matcher = &encoding->matchers[step_index];
    splitter split = {.encoding = encoding, .step_index = step_index, .whole = piece};
    PS_TRY(ps_matcher_start(matcher, pattern, piece.text, encoding->error));
    for (;;) {
        PS_TRY(ps_matcher_next(matcher, encoding->error));
        if (split.end < matcher->start)
            PS_TRY(add_stretch(&split, matcher->start, false));
        if (!matcher->found)
            return pass_on(&split);
        PS_TRY(add_stretch(&split, matcher->end, true));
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

static ps_status run_model(ps_encoding *encoding, ps_slice text)
{
    if (text.size >= INT32_MAX) /* the models count bytes in 32 bits */
        return PS_FAIL(encoding->error, PS_ERROR_ARGUMENT, "the text has a word of 2 GiB or more");
    switch (encoding->tokenizer->model) {
    case PS_TOKENIZER_BPE:
        return ps_bpe_encode(encoding, text);
    case PS_TOKENIZER_UNIGRAM:
        return ps_unigram_encode(encoding, text);
    default:
        return ps_wordpiece_encode(encoding, text);
    }
}

static ps_status run_from(ps_encoding *encoding, size_t step_index, ps_piece piece)
{
    if (!piece.text.size)
        return PS_OK;
    if (step_index == encoding->tokenizer->n_pretokenizers)
        return run_model(encoding, piece.text);
    const ps_pretokenizer *step = &encoding->tokenizer->pretokenizers[step_index];
    if (step->kind == PS_PRETOKENIZE_SPLIT)
        return run_split(encoding, step_index, piece);
    ps_buffer *rewritten = &encoding->rewritten[step_index];
    ps_buffer_truncate(rewritten, 0);
    if (step->kind == PS_PRETOKENIZE_MARK_SPACES)
        mark_spaces(step, piece, rewritten);
    else
        spell_bytes(piece.text, rewritten);
    if (rewritten->failed)
        return PS_FAIL_MEMORY(encoding->error);
    piece.text = ps_slice_of_buffer(rewritten);
    return run_from(encoding, step_index + 1, piece);
}

ps_status ps_pretokenize(ps_encoding *encoding, ps_piece piece)
{
    return run_from(encoding, 0, piece);
}
