/* The normalizers, which rewrite text before it is cut up. */
#include <utf8proc.h>

#include "text/tokenizer/bert_text.h"
#include "text/tokenizer/pipeline.h"

/* NFKC makes at most 11 bytes of one, but a chain of replacements has no bound of its own. */
enum { MAX_GROWTH = 64, MAX_EXTRA_BYTES = 4096 };

static void strip(const ps_normalizer *step, ps_piece *piece, ps_buffer *out)
{
    ps_slice text = piece->text;
    if (step->right)
        text.size = ps_unicode_trim_space(text);
    const size_t start = step->left ? ps_unicode_skip_space(text, 0) : 0;
    piece->is_first &= start == 0;
    ps_slice_append(out, ps_slice_cut(text, start, text.size));
}

static ps_status replace(const ps_normalizer *step, ps_piece *piece, size_t limit, ps_buffer *out,
                         ps_budget *budget, ps_error *error)
{
    ps_search search = {0};
    ps_status status = ps_search_start(&search, &step->pattern, piece->text, budget, error);
    while (status == PS_OK && out->size <= limit) {
        const size_t done = search.end;
        status = ps_search_next(&search, error);
        if (status != PS_OK)
            break;
        ps_slice_append(out, ps_slice_cut(piece->text, done, search.start));
        if (!search.found)
            break;
        ps_slice_append(out, step->content);
        /* A replacement takes the place of its match's last character. */
        if (search.start == 0 && search.end > 0)
            piece->is_first &= step->content.size && !ps_utf8_previous(piece->text, search.end);
    }
    ps_search_free(&search);
    return status;
}

/* 0, which matches no byte, past the end. */
static uint32_t read_unit(ps_slice units, size_t index)
{
    uint32_t unit = 0;
    if (index < units.size / sizeof unit)
        memcpy(&unit, units.data + index * sizeof unit, sizeof unit);
    return unit;
}

/* The map is the trie's size in bytes, the trie, and zero-terminated replacements. */
ps_status ps_normalizer_set_map(ps_normalizer *step, ps_slice map, ps_error *error)
{
    const size_t trie_end = sizeof(uint32_t) + read_unit(map, 0);
    if (trie_end > map.size)
        return PS_FAIL(error, PS_ERROR_FORMAT, "the character map is cut short");
    step->kind = PS_NORMALIZE_CHARACTER_MAP;
    step->trie = ps_slice_cut(map, sizeof(uint32_t), trie_end);
    step->content = ps_slice_cut(map, trie_end, map.size);
    if (ps_utf8_valid_size(step->content) < step->content.size)
        return PS_FAIL(error, PS_ERROR_FORMAT, "the character map is not valid UTF-8");
    return PS_OK;
}

/* The trie is a darts-clone double array. A unit has its byte in the low 8 bits, "a key ends here"
 * in bit 8, and the offset of its children from bit 10 up, times 256 if bit 9 is set. A unit with
 * bit 31 holds a key's value instead. */
enum { UNIT_HAS_VALUE = 1 << 8, UNIT_IS_FAR = 1 << 9 };

static size_t children_offset(uint32_t unit)
{
    return (size_t)(unit >> 10) << (unit & UNIT_IS_FAR ? 8 : 0);
}

/* Appends the replacement for a key that `text` starts with, the shortest unless the step takes
 * the longest. Returns the key's size, or 0 if there is none. */
static size_t append_mapped(const ps_normalizer *step, ps_slice text, ps_buffer *out)
{
    enum { MAX_KEY_BYTES = 256 }; /* a damaged trie may have a loop */
    size_t node = children_offset(read_unit(step->trie, 0)), key_size = 0, start = 0;
    for (size_t i = 0; i < PS_MIN(text.size, MAX_KEY_BYTES) && text.data[i]; i++) {
        const unsigned char byte = text.data[i];
        const uint32_t unit = read_unit(step->trie, node ^ byte);
        if ((unit & 0x800000FF) != byte)
            break;
        node ^= byte ^ children_offset(unit);
        const bool ends_character =
            i + 1 == text.size || !ps_utf8_is_continuation(text.data[i + 1]);
        if (!(unit & UNIT_HAS_VALUE) || !ends_character)
            continue;
        key_size = i + 1;
        start = read_unit(step->trie, node) & 0x7FFFFFFF;
        if (!step->takes_longest)
            break;
    }
    if (!key_size || start >= step->content.size ||
        ps_utf8_is_continuation(step->content.data[start]))
        return 0;
    const char *replacement = step->content.data + start;
    ps_buffer_append(out, replacement, strnlen(replacement, step->content.size - start));
    return key_size;
}

static void map_longest(const ps_normalizer *step, ps_slice text, size_t limit, ps_buffer *out)
{
    for (size_t at = 0; at < text.size && out->size <= limit;) {
        const size_t key_size = append_mapped(step, ps_slice_cut(text, at, text.size), out);
        at += key_size;
        if (!key_size)
            ps_utf8_append(out, ps_utf8_next(text, &at));
    }
}

static size_t grapheme_end(ps_slice text, size_t end)
{
    int32_t state = 0, previous = ps_unicode_stand_in(ps_utf8_next(text, &end));
    for (size_t next = end; next < text.size; end = next) {
        const int32_t code = ps_unicode_stand_in(ps_utf8_next(text, &next));
        if (utf8proc_grapheme_break_stateful(previous, code, &state))
            break;
        previous = code;
    }
    return end;
}

/* As in tokenizers, which differs from SentencePiece: a short grapheme is replaced as a whole,
 * and any other character by character. */
static void map_graphemes(const ps_normalizer *step, ps_slice text, size_t limit, ps_buffer *out)
{
    enum { SHORT_GRAPHEME_BYTES = 5 };
    for (size_t at = 0; at < text.size && out->size <= limit;) {
        const size_t end = grapheme_end(text, at);
        if (end - at <= SHORT_GRAPHEME_BYTES &&
            append_mapped(step, ps_slice_cut(text, at, end), out))
            at = end;
        while (at < end && out->size <= limit) {
            const size_t start = at;
            ps_utf8_next(text, &at);
            if (!append_mapped(step, ps_slice_cut(text, start, at), out))
                ps_slice_append(out, ps_slice_cut(text, start, at));
        }
    }
}

/* May stop early once `out` is longer than `limit`. */
static ps_status run_step(const ps_normalizer *step, ps_piece *piece, size_t limit, ps_buffer *out,
                          ps_budget *budget, ps_error *error)
{
    switch (step->kind) {
    case PS_NORMALIZE_FORM:
        ps_unicode_normalize(piece->text, step->compose, step->compatible, out);
        break;
    case PS_NORMALIZE_LOWERCASE:
        ps_unicode_lowercase(piece->text, out);
        break;
    case PS_NORMALIZE_STRIP:
        strip(step, piece, out);
        break;
    case PS_NORMALIZE_PREPEND:
        ps_slice_append(out, step->content);
        ps_slice_append(out, piece->text);
        break;
    case PS_NORMALIZE_REPLACE:
        return replace(step, piece, limit, out, budget, error);
    case PS_NORMALIZE_CHARACTER_MAP:
        (step->takes_longest ? map_longest : map_graphemes)(step, piece->text, limit, out);
        break;
    case PS_NORMALIZE_CLEAN:
        ps_bert_clean(piece->text, out);
        break;
    case PS_NORMALIZE_SPACE_IDEOGRAPHS:
        ps_bert_space_ideographs(piece->text, out);
        break;
    }
    return PS_OK;
}

ps_status ps_normalize(const ps_tokenizer *tokenizer, ps_piece *piece, ps_buffer *storage,
                       ps_budget *budget, ps_error *error)
{
    const size_t limit = MAX_GROWTH * piece->text.size + MAX_EXTRA_BYTES;
    for (size_t i = 0; i < tokenizer->n_normalizers && piece->text.size; i++) {
        ps_buffer out = {0};
        const ps_status status =
            run_step(&tokenizer->normalizers[i], piece, limit, &out, budget, error);
        ps_buffer_free(storage);
        *storage = out;
        piece->text = ps_slice_of_buffer(storage);
        PS_TRY(status);
        if (out.failed)
            return PS_FAIL_MEMORY(error);
        if (out.size > limit)
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           "the tokenizer's normalizer makes text over %d times longer",
                           MAX_GROWTH);
        PS_TRY(ps_budget_spend(budget, out.size, error));
    }
    return PS_OK;
}
