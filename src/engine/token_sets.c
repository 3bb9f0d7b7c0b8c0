#include "engine/token_sets.h"

#include <stdlib.h>
#include <string.h>

enum { WORD_BITS = 32 };

size_t ps_token_set_bytes(int32_t vocab_size)
{
    return PS_CEIL_DIV((size_t)vocab_size, WORD_BITS) * sizeof(ps_token_set);
}

ps_token_set *ps_token_set_create(int32_t vocab_size)
{
    return calloc(1, ps_token_set_bytes(vocab_size));
}

bool ps_token_set_trim(ps_token_set *set, int32_t vocab_size)
{
    if (vocab_size % WORD_BITS)
        set[vocab_size / WORD_BITS] &= (1u << vocab_size % WORD_BITS) - 1;
    for (int32_t word = 0; word < PS_CEIL_DIV(vocab_size, WORD_BITS); word++)
        if (set[word])
            return true;
    return false;
}

void ps_token_set_add(ps_token_set *set, int32_t token)
{
    set[token / WORD_BITS] |= 1u << token % WORD_BITS;
}

void ps_token_sets_free(ps_token_sets *sets)
{
    free(sets->default_breakers);
    free(sets->spared);
    *sets = (ps_token_sets){0};
}

/* `text` is not empty. */
typedef bool text_test(const ps_buffer *text, const ps_request *request);

/* A new set of the tokens whose text, on its own in the middle of a reply, passes the test. */
static ps_token_set *find_tokens(const ps_token_sets *sets, text_test *passes,
                                 const ps_request *request)
{
    ps_token_set *set = ps_token_set_create(sets->vocab_size);
    if (!set || !sets->tokenizer)
        return set;
    ps_detokenizer *detokenizer =
        ps_detokenizer_create(sets->tokenizer, /*continues_text=*/true, /*skip_special=*/false);
    ps_buffer text = {.failed = !detokenizer};
    for (int32_t token = 0; token < sets->vocab_size && !text.failed; token++) {
        ps_buffer_truncate(&text, 0);
        ps_detokenizer_push(detokenizer, token, &text);
        ps_detokenizer_finish(detokenizer, &text);
        if (text.size > 0 && passes(&text, request))
            ps_token_set_add(set, token);
    }
    if (text.failed) {
        free(set);
        set = NULL;
    }
    ps_buffer_free(&text);
    ps_detokenizer_destroy(detokenizer);
    return set;
}

/* ---- DRY's breakers ---- */

static bool has_breaker(const ps_buffer *text, const ps_request *request)
{
    for (size_t i = 0; i < request->n_dry_breakers; i++) {
        const char *breaker = request->dry_breakers[i];
        if (memmem(text->data, text->size, breaker, strlen(breaker)))
            return true;
    }
    return false;
}

static bool same_breakers(const ps_request *a, const ps_request *b)
{
    bool same = a->n_dry_breakers == b->n_dry_breakers;
    for (size_t i = 0; same && i < a->n_dry_breakers; i++)
        same = !strcmp(a->dry_breakers[i], b->dry_breakers[i]);
    return same;
}

ps_token_set *ps_token_sets_breakers(ps_token_sets *sets, const ps_request *request)
{
    if (!same_breakers(request, &sets->defaults->request))
        return find_tokens(sets, has_breaker, request);
    if (!sets->default_breakers)
        sets->default_breakers = find_tokens(sets, has_breaker, request);
    ps_token_set *copy = sets->default_breakers ? ps_token_set_create(sets->vocab_size) : NULL;
    return copy ? memcpy(copy, sets->default_breakers, ps_token_set_bytes(sets->vocab_size)) : NULL;
}

/* ---- What XTC spares ---- */

static bool is_line_ends(const ps_buffer *text, const ps_request *request)
{
    (void)request;
    return strspn(text->data, "\r\n") == text->size;
}

const ps_token_set *ps_token_sets_spared(ps_token_sets *sets)
{
    if (sets->spared)
        return sets->spared;
    sets->spared = find_tokens(sets, is_line_ends, NULL);
    const ps_stop_ids *stop_ids = &sets->defaults->stop_ids;
    for (size_t i = 0; sets->spared && i < stop_ids->count; i++)
        if (stop_ids->ids[i] < sets->vocab_size)
            ps_token_set_add(sets->spared, stop_ids->ids[i]);
    return sets->spared;
}
