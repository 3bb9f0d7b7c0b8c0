#include "text/grammar/lexicon.h"

#include <stdlib.h>

/* Each holds the one before. PROSE lacks the brackets of markers such as </think> and [/INST], so
 * that text up to a marker takes all of it. */
enum { LOWER_CASE, LETTERS, WORDS, PROSE, JSON_STRING };

/* Within a character: the range of its next byte, and the place after that. */
static const struct {
    unsigned char low, high, then;
} continuations[] = {{0, 0, 0},       {0x80, 0xBF, 0}, {0x80, 0xBF, 1}, {0x80, 0xBF, 2},
                     {0xA0, 0xBF, 1}, {0x80, 0x9F, 1}, {0x90, 0xBF, 2}, {0x80, 0x8F, 2}};

static int place_after_lead(unsigned char byte)
{
    if (byte < 0xC2 || byte > 0xF4)
        return -1;
    if (byte < 0xF0)
        return byte < 0xE0 ? 1 : byte == 0xE0 ? 4 : byte == 0xED ? 5 : 2;
    return byte == 0xF0 ? 6 : byte == 0xF4 ? 7 : 3;
}

static int first_alphabet_with(unsigned char byte)
{
    if (byte >= 'a' && byte <= 'z')
        return LOWER_CASE;
    if (byte >= 'A' && byte <= 'Z')
        return LETTERS;
    if (byte == ' ')
        return WORDS;
    if (byte < ' ' || byte == 0x7F || byte == '"' || byte == '\\')
        return PS_N_ALPHABETS;
    return byte == '<' || byte == '>' || byte == '[' || byte == ']' ? JSON_STRING : PROSE;
}

int ps_alphabet_step(int alphabet, int place, unsigned char byte)
{
    if (place) {
        const bool fits = byte >= continuations[place].low && byte <= continuations[place].high;
        return fits ? continuations[place].then : -1;
    }
    if (first_alphabet_with(byte) > alphabet)
        return -1;
    return byte < 0x80 ? 0 : place_after_lead(byte);
}

void ps_tokens_add_all(ps_token_set *restrict set, const ps_token_set *restrict more,
                       size_t n_words)
{
    for (size_t i = 0; i < n_words; i++)
        set[i] |= more[i];
}

typedef struct {
    ps_slice bytes;
    int32_t id;
    int alphabet;     /* or PS_N_ALPHABETS */
    int n_characters; /* an unfinished one at the end counts */
} entry;

static entry classify(ps_slice bytes, int32_t id)
{
    entry token = {bytes, id, LOWER_CASE, 0};
    int place = 0;
    for (size_t i = 0; i < bytes.size && place >= 0; i++) {
        token.n_characters += place == 0;
        token.alphabet = PS_MAX(token.alphabet, first_alphabet_with(bytes.data[i]));
        place = ps_alphabet_step(JSON_STRING, place, bytes.data[i]);
    }
    if (place < 0 || token.n_characters > PS_ALPHABET_MAX_CHARACTERS)
        token.alphabet = PS_N_ALPHABETS;
    return token;
}

static int compare_entries(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    if (a->alphabet != b->alphabet)
        return a->alphabet - b->alphabet;
    const int order = memcmp(a->bytes.data, b->bytes.data, PS_MIN(a->bytes.size, b->bytes.size));
    return order ? order : (a->bytes.size > b->bytes.size) - (a->bytes.size < b->bytes.size);
}

/* Tokens come in order. One with the same bytes as `previous` gets a last node of its own. `path`
 * holds the nodes of the previous token. */
static bool add_to_trie(ps_trie *trie, const entry *token, ps_slice previous, uint32_t *path)
{
    const ps_slice bytes = token->bytes;
    if (!ps_array_reserve(&trie->nodes, &trie->capacity, trie->n_nodes + bytes.size,
                          sizeof *trie->nodes))
        return false;
    size_t depth = 0;
    while (depth < PS_MIN(previous.size, bytes.size - 1) &&
           previous.data[depth] == bytes.data[depth])
        depth++;
    for (; depth < bytes.size; depth++) {
        path[depth] = trie->n_nodes;
        trie->nodes[trie->n_nodes++] =
            (ps_trie_node){(unsigned char)bytes.data[depth], depth, 0, -1};
    }
    trie->nodes[trie->n_nodes - 1].token = token->id;
    for (size_t i = 0; i < bytes.size; i++)
        trie->nodes[path[i]].end = trie->n_nodes;
    return true;
}

static bool index_spellings(const ps_lexicon *lexicon, ps_spellings *spellings)
{
    const size_t n_words = lexicon->n_words;
    entry *tokens = calloc(lexicon->vocab_size, sizeof *tokens);
    uint32_t *path = calloc(lexicon->longest_bytes + 1, sizeof *path);
    spellings->by_length =
        calloc(n_words * PS_N_ALPHABETS * (PS_ALPHABET_MAX_CHARACTERS + 1), sizeof(ps_token_set));
    bool ok = tokens && path && spellings->by_length;

    size_t n_tokens = 0;
    for (int32_t id = 0; ok && id < lexicon->vocab_size; id++)
        if (ps_spelling_of(spellings, id).size)
            tokens[n_tokens++] = classify(ps_spelling_of(spellings, id), id);
    if (ok)
        qsort(tokens, n_tokens, sizeof *tokens, compare_entries);
    for (size_t i = 0; ok && i < n_tokens; i++) {
        const entry *token = &tokens[i];
        ps_trie *trie = &spellings->tries[token->alphabet];
        ok = add_to_trie(trie, token, trie->n_nodes ? token[-1].bytes : ps_slice_of(""), path);
        if (token->alphabet < PS_N_ALPHABETS)
            ps_tokens_add(
                ps_spellings_up_to(spellings, n_words, token->alphabet, token->n_characters),
                token->id);
    }
    for (int alphabet = 0; ok && alphabet < PS_N_ALPHABETS; alphabet++)
        for (int n = 1; n <= PS_ALPHABET_MAX_CHARACTERS; n++)
            ps_tokens_add_all(ps_spellings_up_to(spellings, n_words, alphabet, n),
                              ps_spellings_up_to(spellings, n_words, alphabet, n - 1), n_words);
    free(tokens);
    free(path);
    return ok;
}

/* At the start of a text, decoders drop spaces and change nothing else. */
static void spell_as_first(const ps_tokenizer *tokenizer, int32_t id, ps_slice middle,
                           ps_buffer *bytes)
{
    if (!memchr(middle.data, ' ', middle.size) || ps_utf8_valid_size(middle) < middle.size) {
        ps_slice_append(bytes, middle);
        return;
    }
    ps_detokenizer *detokenizer = ps_detokenizer_create(tokenizer, false, false);
    if (!detokenizer) {
        bytes->failed = true;
        return;
    }
    ps_detokenizer_push(detokenizer, id, bytes);
    ps_detokenizer_finish(detokenizer, bytes);
    ps_detokenizer_destroy(detokenizer);
}

static void read_token(ps_lexicon *lexicon, int32_t id)
{
    ps_spellings *middle = &lexicon->middle, *first = &lexicon->first;
    if (!ps_tokens_have(lexicon->ends, id))
        ps_tokenizer_token_bytes(lexicon->tokenizer, id, &middle->bytes);
    if (middle->bytes.size > middle->offsets[id])
        ps_tokens_add(lexicon->ordinary, id);
    if (ps_tokenizer_is_special(lexicon->tokenizer, id))
        ps_buffer_truncate(&middle->bytes, middle->offsets[id]);
    middle->offsets[id + 1] = middle->bytes.size;

    const ps_slice bytes = ps_spelling_of(middle, id);
    spell_as_first(lexicon->tokenizer, id, bytes, &first->bytes);
    first->offsets[id + 1] = first->bytes.size;
    const size_t first_size = ps_spelling_of(first, id).size;
    if (bytes.size && !first_size)
        ps_tokens_add(first->silent, id);
    lexicon->first_differs |= first_size != bytes.size;
    lexicon->longest_bytes = PS_MAX(lexicon->longest_bytes, PS_MAX(bytes.size, first_size));
}

static bool allocate_spellings(const ps_lexicon *lexicon, ps_spellings *spellings)
{
    spellings->offsets = calloc((size_t)lexicon->vocab_size + 1, sizeof *spellings->offsets);
    spellings->silent = calloc(lexicon->n_words, sizeof(ps_token_set));
    return spellings->offsets && spellings->silent;
}

ps_status ps_lexicon_build(ps_lexicon *lexicon, const ps_tokenizer *tokenizer, int32_t vocab_size,
                           const int32_t *end_ids, size_t n_end_ids, ps_error *error)
{
    *lexicon = (ps_lexicon){.tokenizer = tokenizer, .vocab_size = vocab_size};
    if (vocab_size < 1)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "a grammar needs a vocabulary");
    lexicon->n_words = PS_CEIL_DIV((size_t)vocab_size, 32);
    lexicon->ends = calloc(lexicon->n_words, sizeof(ps_token_set));
    lexicon->ordinary = calloc(lexicon->n_words, sizeof(ps_token_set));
    if (!lexicon->ends || !lexicon->ordinary || !allocate_spellings(lexicon, &lexicon->middle) ||
        !allocate_spellings(lexicon, &lexicon->first))
        return PS_FAIL_MEMORY(error);

    for (size_t i = 0; i < n_end_ids; i++)
        if (end_ids[i] >= 0 && end_ids[i] < vocab_size) /* the model never draws the others */
            ps_tokens_add(lexicon->ends, end_ids[i]);
    for (int32_t id = 0; id < vocab_size; id++)
        read_token(lexicon, id);
    if (lexicon->middle.bytes.failed || lexicon->first.bytes.failed ||
        !index_spellings(lexicon, &lexicon->middle) ||
        (lexicon->first_differs && !index_spellings(lexicon, &lexicon->first)))
        return PS_FAIL_MEMORY(error);
    return PS_OK;
}

static void free_spellings(ps_spellings *spellings)
{
    ps_buffer_free(&spellings->bytes);
    free(spellings->offsets);
    for (size_t i = 0; i < PS_COUNT(spellings->tries); i++)
        free(spellings->tries[i].nodes);
    free(spellings->by_length);
    free(spellings->silent);
}

void ps_lexicon_free(ps_lexicon *lexicon)
{
    free(lexicon->ends);
    free(lexicon->ordinary);
    free_spellings(&lexicon->middle);
    free_spellings(&lexicon->first);
}
