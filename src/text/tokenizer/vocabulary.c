#include "text/tokenizer/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/system.h"

/* Each token follows one unused byte, so that an offset of 0 marks an id without a token. */
struct ps_vocabulary_span {
    uint32_t offset, size;
};

static ps_slice token_at(const ps_vocabulary *vocabulary, int32_t id)
{
    const struct ps_vocabulary_span span = vocabulary->spans[id];
    return (ps_slice){vocabulary->bytes.data + span.offset, span.size};
}

ps_slice ps_vocabulary_token(const ps_vocabulary *vocabulary, int32_t id)
{
    const bool exists = id >= 0 && id < vocabulary->size && vocabulary->spans[id].offset;
    return exists ? token_at(vocabulary, id) : (ps_slice){0};
}

/* The slot that holds `token`, or the empty one where it belongs. */
static int32_t *find_slot(const ps_vocabulary *vocabulary, ps_slice token)
{
    for (size_t hash = ps_hash_bytes(vocabulary->seed, token.data, token.size);; hash++) {
        int32_t *slot = &vocabulary->slots[hash & (vocabulary->n_slots - 1)];
        if (!*slot)
            return slot;
        const ps_slice held = token_at(vocabulary, *slot - 1);
        if (held.size == token.size && ps_slice_starts_with(held, token))
            return slot;
    }
}

int32_t ps_vocabulary_find(const ps_vocabulary *vocabulary, ps_slice token)
{
    return vocabulary->count ? *find_slot(vocabulary, token) - 1 : -1;
}

/* Keeps the table at most half full. */
bool ps_vocabulary_reserve(ps_vocabulary *vocabulary, size_t count)
{
    const size_t n_old = vocabulary->n_slots;
    if (count <= n_old / 2)
        return true;
    size_t n_new = 64;
    while (n_new / 2 < count)
        n_new *= 2;
    int32_t *old = vocabulary->slots, *slots = calloc(n_new, sizeof *slots);
    if (!slots)
        return false;
    vocabulary->slots = slots;
    vocabulary->n_slots = n_new;
    if (!n_old)
        vocabulary->seed = ps_system_random();
    for (size_t i = 0; i < n_old; i++)
        if (old[i])
            *find_slot(vocabulary, token_at(vocabulary, old[i] - 1)) = old[i];
    free(old);
    return true;
}

ps_status ps_vocabulary_add(ps_vocabulary *vocabulary, ps_slice token, int64_t id, ps_error *error)
{
    if (id < 0 || id >= PS_VOCABULARY_MAX_SIZE)
        return PS_FAIL(error, PS_ERROR_FORMAT, "token id %" PRId64 " is outside 0 to %d", id,
                       PS_VOCABULARY_MAX_SIZE - 1);
    if (ps_vocabulary_token(vocabulary, (int32_t)id).data)
        return PS_FAIL(error, PS_ERROR_FORMAT, "two tokens have the id %" PRId64, id);
    if (token.size > PS_TOKEN_MAX_BYTES)
        return PS_FAIL(error, PS_ERROR_FORMAT, "a token is longer than the limit of %d bytes",
                       PS_TOKEN_MAX_BYTES);
    ps_buffer_append(&vocabulary->bytes, "", 1);
    const size_t offset = vocabulary->bytes.size;
    ps_slice_append(&vocabulary->bytes, token);
    if (vocabulary->bytes.failed || offset > INT32_MAX ||
        !ps_vocabulary_reserve(vocabulary, vocabulary->count + 1) ||
        !ps_array_reserve(&vocabulary->spans, &vocabulary->capacity, id + 1,
                          sizeof *vocabulary->spans))
        return PS_FAIL_MEMORY(error);
    while (vocabulary->size <= id)
        vocabulary->spans[vocabulary->size++] = (struct ps_vocabulary_span){0};
    vocabulary->spans[id] = (struct ps_vocabulary_span){offset, token.size};
    *find_slot(vocabulary, token) = (int32_t)id + 1;
    vocabulary->count++;
    return PS_OK;
}

void ps_vocabulary_free(ps_vocabulary *vocabulary)
{
    ps_buffer_free(&vocabulary->bytes);
    free(vocabulary->spans);
    free(vocabulary->slots);
    *vocabulary = (ps_vocabulary){0};
}

static int compare_tokens(const void *a, const void *b, void *vocabulary)
{
    const ps_slice left = token_at(vocabulary, *(const int32_t *)a);
    const ps_slice right = token_at(vocabulary, *(const int32_t *)b);
    const int order = memcmp(left.data, right.data, PS_MIN(left.size, right.size));
    return order ? order : (int)left.size - (int)right.size;
}

ps_status ps_prefix_index_build(ps_prefix_index *index, const ps_vocabulary *vocabulary,
                                ps_error *error)
{
    *index = (ps_prefix_index){.vocabulary = vocabulary};
    index->ids = calloc(vocabulary->count + 1, sizeof *index->ids);
    if (!index->ids)
        return PS_FAIL_MEMORY(error);
    size_t count = 0;
    for (int32_t id = 0; id < vocabulary->size; id++) {
        const ps_slice token = ps_vocabulary_token(vocabulary, id);
        if (token.size && ps_vocabulary_find(vocabulary, token) == id) {
            index->ids[count++] = id;
            index->starts[(unsigned char)token.data[0] + 1]++;
        }
    }
    for (int byte = 0; byte < 256; byte++)
        index->starts[byte + 1] += index->starts[byte];
    ps_system_sort(index->ids, count, sizeof *index->ids, compare_tokens, (void *)vocabulary);
    return PS_OK;
}

void ps_prefix_index_free(ps_prefix_index *index)
{
    free(index->ids);
    index->ids = NULL;
}

/* The first of the search's tokens whose next byte is at least `byte`. */
static uint32_t lower_bound(const ps_prefix_index *index, const ps_prefix_search *search, int byte)
{
    uint32_t low = search->low, high = search->high;
    while (low < high) {
        const uint32_t middle = low + (high - low) / 2;
        const ps_slice token = token_at(index->vocabulary, index->ids[middle]);
        if (token.size == search->size || (unsigned char)token.data[search->size] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int32_t ps_prefix_next(const ps_prefix_index *index, ps_slice text, ps_prefix_search *search)
{
    while (search->size < text.size) {
        const int byte = (unsigned char)text.data[search->size];
        search->low = search->size ? lower_bound(index, search, byte) : index->starts[byte];
        search->high =
            search->size ? lower_bound(index, search, byte + 1) : index->starts[byte + 1];
        if (search->low == search->high)
            break;
        const int32_t shortest = index->ids[search->low];
        if (token_at(index->vocabulary, shortest).size == ++search->size)
            return shortest;
    }
    return -1;
}
