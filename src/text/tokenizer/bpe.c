/* Byte-pair encoding: from single characters, merge the pair of lowest rank, leftmost first. A heap
 * of candidates over a linked list makes that O(n log n) in a piece's length. */
#include <stdlib.h>
#include <utf8proc.h>

#include "base/hash.h"
#include "base/system.h"
#include "text/tokenizer/pipeline.h"

ps_status ps_bpe_add_merge(ps_tokenizer *tokenizer, ps_slice joined, size_t left_size,
                           ps_error *error)
{
    const ps_slice tokens[] = {ps_slice_cut(joined, 0, left_size),
                               ps_slice_cut(joined, left_size, joined.size), joined};
    int32_t ids[PS_COUNT(tokens)];
    for (size_t i = 0; i < PS_COUNT(tokens); i++) {
        ids[i] = ps_vocabulary_find(&tokenizer->vocabulary, tokens[i]);
        if (ids[i] < 0)
            return PS_FAIL(error, PS_ERROR_FORMAT, "\"%.*s\" is not in the vocabulary",
                           PS_SLICE_SHOWN(tokens[i]));
    }
    ps_bpe *bpe = &tokenizer->bpe;
    if (!ps_array_reserve(&bpe->merges, &bpe->capacity, bpe->n_merges + 1, sizeof *bpe->merges))
        return PS_FAIL_MEMORY(error);
    bpe->merges[bpe->n_merges++] = (ps_merge){ids[0], ids[1], ids[2]};
    return PS_OK;
}

/* The slot that holds the pair, or the empty one where it belongs. */
static uint32_t *find_slot(const ps_bpe *bpe, int32_t left, int32_t right)
{
    const uint64_t hash = (uint32_t)ps_hash_word(bpe->seed, (uint64_t)left << 22 ^ (uint64_t)right);
    for (size_t at = hash * bpe->n_slots >> 32;; at = at + 1 < bpe->n_slots ? at + 1 : 0) {
        uint32_t *slot = &bpe->slots[at];
        if (!*slot ||
            (bpe->merges[*slot - 1].left == left && bpe->merges[*slot - 1].right == right))
            return slot;
    }
}

ps_status ps_bpe_prepare(ps_tokenizer *tokenizer, ps_error *error)
{
    ps_bpe *bpe = &tokenizer->bpe;
    bpe->n_slots = 3 * bpe->n_merges + 1; /* sparse, since many look-ups find nothing */
    bpe->slots = calloc(bpe->n_slots, sizeof *bpe->slots);
    if (!bpe->slots)
        return PS_FAIL_MEMORY(error);
    bpe->seed = ps_system_random();
    for (size_t rank = 0; rank < bpe->n_merges; rank++)
        *find_slot(bpe, bpe->merges[rank].left, bpe->merges[rank].right) = rank + 1;
    for (int32_t code = 0; code < PS_BYTE_LEVEL_CODES; code++) {
        char bytes[4];
        const ps_slice character = {bytes, utf8proc_encode_char(code, (utf8proc_uint8_t *)bytes)};
        bpe->character_ids[code] = ps_vocabulary_find(&tokenizer->vocabulary, character);
    }
    return PS_OK;
}

typedef struct {
    int32_t id;             /* -1 once merged into the symbol before it */
    int32_t previous, next; /* -1 and n_symbols at the ends */
} symbol;

typedef struct {
    const ps_tokenizer *tokenizer;
    const ps_bpe *bpe;
    ps_budget *budget;
    ps_slice text;
    symbol *symbols; /* when merging by score, one for each byte of the text */
    int32_t n_symbols;
    uint64_t *heap; /* candidates, as rank << 32 | left symbol; some are out of date */
    size_t heap_size;
} merger;

static void add_symbol(merger *word, int32_t id)
{
    word->symbols[word->n_symbols] = (symbol){id, word->n_symbols - 1, word->n_symbols + 1};
    word->n_symbols++;
}

/* As in tokenizers, an unknown token is written when the next known or unknown character comes,
 * and so after any byte tokens between. */
static ps_status add_characters(ps_encoder *encoder, merger *word, ps_slice text)
{
    const ps_tokenizer *tokenizer = encoder->tokenizer;
    bool owes_unknown = false;
    for (size_t at = 0; at < text.size;) {
        const size_t start = at;
        const int32_t code = ps_utf8_next(text, &at);
        const ps_slice character = ps_slice_cut(text, start, at);
        const int32_t id = code < PS_BYTE_LEVEL_CODES
                               ? word->bpe->character_ids[code]
                               : ps_vocabulary_find(&tokenizer->vocabulary, character);
        if (id >= 0) {
            if (owes_unknown)
                add_symbol(word, tokenizer->unknown_id);
            owes_unknown = false;
            add_symbol(word, id);
        } else if (ps_tokenizer_has_bytes(tokenizer, character)) {
            for (size_t i = start; i < at; i++)
                add_symbol(word, tokenizer->byte_ids[(unsigned char)text.data[i]]);
        } else if (tokenizer->unknown_id >= 0) {
            if (owes_unknown && !word->bpe->fuse_unknown)
                add_symbol(word, tokenizer->unknown_id);
            owes_unknown = true;
        } else if (!tokenizer->drop_unknown) {
            return ps_encoder_refuse(encoder, character);
        }
    }
    if (owes_unknown)
        add_symbol(word, tokenizer->unknown_id);
    return PS_OK;
}

typedef struct {
    int32_t merged; /* -1 for two symbols that don't merge */
    uint32_t rank;
} pairing;

/* A float's bits, rearranged so that a higher score is a lower number. */
static uint32_t rank_of_score(double score)
{
    const float single = score == 0 ? 0 : (float)score; /* without the sign of -0 */
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    return bits >> 31 ? bits : bits ^ INT32_MAX;
}

/* Of the symbol at `left` and the next. */
static pairing pair_at(const merger *word, int32_t left)
{
    const pairing none = {.merged = -1};
    if (left < 0 || word->symbols[left].id < 0 || word->symbols[left].next == word->n_symbols)
        return none;
    const symbol *first = &word->symbols[left], *second = &word->symbols[first->next];
    if (word->bpe->merges_by_score) {
        const int32_t id = ps_vocabulary_find(&word->tokenizer->vocabulary,
                                              ps_slice_cut(word->text, left, second->next));
        return id < 0 ? none : (pairing){id, rank_of_score(word->tokenizer->scores[id])};
    }
    const uint32_t slot = *find_slot(word->bpe, first->id, second->id);
    return slot ? (pairing){word->bpe->merges[slot - 1].merged, slot - 1} : none;
}

/* Whether a candidate of this rank still stands for the pair that is now at its place. */
static bool is_current(const merger *word, pairing pair, uint32_t rank)
{
    if (pair.merged < 0 || word->bpe->merges_by_score)
        return pair.merged >= 0 && pair.rank == rank;
    return pair.merged == word->bpe->merges[rank].merged;
}

/* Puts `candidate` in the heap's free place `at`, or above it. */
static void sift_up(uint64_t *heap, size_t at, uint64_t candidate)
{
    for (; at && heap[(at - 1) / 2] > candidate; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = candidate;
}

static void offer(merger *word, int32_t left)
{
    const pairing pair = pair_at(word, left);
    if (pair.merged >= 0)
        sift_up(word->heap, word->heap_size++, (uint64_t)pair.rank << 32 | (uint32_t)left);
}

static uint64_t take_best(merger *word)
{
    uint64_t *heap = word->heap;
    const uint64_t best = heap[0];
    const size_t size = --word->heap_size;
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < size; at = child) {
        child += heap[child + 1] < heap[child] && child + 1 < size;
        heap[at] = heap[child];
    }
    sift_up(heap, at, heap[size]);
    return best;
}

/* Merging by score looks up each pair's text, and stops early once that has spent the budget. */
static void merge_all(merger *word)
{
    for (int32_t left = 0; left < word->n_symbols; left++)
        offer(word, left);
    while (word->heap_size) {
        const uint64_t best = take_best(word);
        const int32_t left = (int32_t)(best & UINT32_MAX);
        const pairing pair = pair_at(word, left);
        if (!is_current(word, pair, best >> 32))
            continue;
        symbol *first = &word->symbols[left], *second = &word->symbols[first->next];
        first->id = pair.merged;
        first->next = second->next;
        second->id = -1;
        if (first->next < word->n_symbols)
            word->symbols[first->next].previous = left;
        if (word->bpe->merges_by_score && !ps_budget_take(word->budget, first->next - left))
            return;
        offer(word, first->previous);
        offer(word, left);
    }
}

/* As in SentencePiece, a character without a token of its own may still become part of one. */
static ps_status encode_by_score(ps_encoder *encoder, merger *word)
{
    enum { NO_TOKEN = INT32_MAX };
    const ps_tokenizer *tokenizer = word->tokenizer;
    int32_t previous = -1;
    for (size_t end = 0; end < word->text.size;) {
        const size_t start = end;
        ps_utf8_next(word->text, &end);
        const int32_t id =
            ps_vocabulary_find(&tokenizer->vocabulary, ps_slice_cut(word->text, start, end));
        word->symbols[start] = (symbol){id < 0 ? NO_TOKEN : id, previous, (int32_t)end};
        for (size_t inside = start + 1; inside < end; inside++)
            word->symbols[inside].id = -1;
        previous = (int32_t)start;
    }
    word->n_symbols = (int32_t)word->text.size;
    merge_all(word);
    PS_TRY(ps_encoder_check_budget(encoder));
    for (int32_t at = 0; at < word->n_symbols; at = word->symbols[at].next) {
        const ps_slice text = ps_slice_cut(word->text, at, word->symbols[at].next);
        if (word->symbols[at].id != NO_TOKEN)
            ps_encoder_emit(encoder, word->symbols[at].id);
        else if (ps_tokenizer_has_bytes(tokenizer, text))
            for (size_t i = 0; i < text.size; i++)
                ps_encoder_emit(encoder, tokenizer->byte_ids[(unsigned char)text.data[i]]);
        else if (tokenizer->unknown_id >= 0)
            ps_encoder_emit(encoder, tokenizer->unknown_id);
        else
            return ps_encoder_refuse(encoder, text);
    }
    return PS_OK;
}

ps_status ps_bpe_encode(ps_encoder *encoder, ps_slice text)
{
    const ps_tokenizer *tokenizer = encoder->tokenizer;
    const int32_t whole =
        tokenizer->bpe.ignore_merges ? ps_vocabulary_find(&tokenizer->vocabulary, text) : -1;
    if (whole >= 0) {
        ps_encoder_emit(encoder, whole);
        return PS_OK;
    }
    /* At most one symbol a byte. Each merge takes one candidate and offers up to two. */
    const size_t heap_bytes = 2 * text.size * sizeof(uint64_t);
    if (!ps_array_reserve(&encoder->scratch, &encoder->scratch_capacity,
                          heap_bytes + text.size * sizeof(symbol), 1))
        return PS_FAIL_MEMORY(encoder->error);
    merger word = {.tokenizer = tokenizer,
                   .bpe = &tokenizer->bpe,
                   .budget = &encoder->budget,
                   .text = text,
                   .heap = (uint64_t *)encoder->scratch,
                   .symbols = (symbol *)(encoder->scratch + heap_bytes)};
    if (tokenizer->bpe.merges_by_score)
        return encode_by_score(encoder, &word);
    PS_TRY(add_characters(encoder, &word, text));
    merge_all(&word);
    for (int32_t at = 0; at < word.n_symbols; at = word.symbols[at].next)
        ps_encoder_emit(encoder, word.symbols[at].id);
    return PS_OK;
}
