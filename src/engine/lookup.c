#include "engine/lookup.h"

#include <stdlib.h>

#include "base/memory.h"

enum { LONGEST_MATCH = 16, MOST_ENTRIES = 1 << 19 };

/* The latest place of a short n-gram would hide a better, earlier one. */
static const int32_t ORDERS[] = {6, 3, 2};

bool ps_lookup_init(ps_lookup *lookup, int32_t max_length)
{
    uint32_t size = 64;
    while (size < MOST_ENTRIES && size / 8 < (uint32_t)max_length)
        size *= 2;
    *lookup = (ps_lookup){.followers = calloc(size, sizeof(int32_t)), .mask = size - 1};
    return lookup->followers != NULL;
}

void ps_lookup_free(ps_lookup *lookup)
{
    free(lookup->followers);
}

/* Of the `order` tokens before `end`. */
static int32_t *entry_of(const ps_lookup *lookup, const int32_t *end, int32_t order)
{
    uint64_t hash = (uint64_t)order;
    for (const int32_t *token = end - order; token < end; token++)
        hash = (hash + (uint32_t)*token + 1) * 0x9e3779b97f4a7c15u;
    return &lookup->followers[hash >> 40 & lookup->mask];
}

static int32_t match_length(const int32_t *tokens, int32_t source, int32_t end)
{
    int32_t length = 0;
    while (length < PS_MIN(source, LONGEST_MATCH) &&
           tokens[source - 1 - length] == tokens[end - 1 - length])
        length++;
    return length;
}

/* Files the n-grams that end the tokens read, and takes a longer match if one of them has it. */
static void index_end(ps_lookup *lookup, const int32_t *tokens, bool seeks)
{
    const int32_t end = lookup->n_read;
    for (size_t i = 0; i < PS_COUNT(ORDERS); i++) {
        if (end < ORDERS[i])
            continue;
        int32_t *entry = entry_of(lookup, tokens + end, ORDERS[i]);
        /* Another order may just have taken the same entry. */
        const int32_t length = seeks && *entry < end ? match_length(tokens, *entry, end) : 0;
        if (length >= ORDERS[i] && length > lookup->length) {
            lookup->source = *entry;
            lookup->length = length;
        }
        *entry = end;
    }
}

void ps_lookup_read(ps_lookup *lookup, const int32_t *tokens, int32_t n_tokens, int32_t n_prompt,
                    ps_record *own, ps_record *shared)
{
    while (lookup->n_read < n_tokens) {
        if (lookup->length > 0) {
            const bool holds = tokens[lookup->source++] == tokens[lookup->n_read];
            ps_record_add(own, shared, ps_lookup_class(lookup, 0), holds);
            lookup->length = holds ? PS_MIN(lookup->length + 1, LONGEST_MATCH) : 0;
        }
        lookup->n_read++;
        index_end(lookup, tokens, lookup->n_read >= n_prompt);
    }
}

int32_t ps_lookup_guess(const ps_lookup *lookup, const int32_t *tokens, int32_t ahead)
{
    /* A copy that catches up with its own start goes round again. */
    return tokens[lookup->source + ahead % (lookup->n_read - lookup->source)];
}

int32_t ps_lookup_class(const ps_lookup *lookup, int32_t ahead)
{
    const int32_t length = lookup->length + ahead;
    return (length >= 3) + (length >= 5) + (length >= 9);
}
