/* Lists of ps_sample_keys in no order, and selection from them without a sort. */
#ifndef PS_BACKENDS_SAMPLER_KEYS_H
#define PS_BACKENDS_SAMPLER_KEYS_H

#include "backends/sampler/row.h"

/* Moves the keys above a pivot before it and the others after it, and returns its index. */
static inline int32_t partition(uint64_t *keys, int32_t begin, int32_t end)
{
    const uint64_t random = ps_sample_mix((uint64_t)begin << 32 | (uint32_t)end);
    const int32_t chosen = begin + (int32_t)((random >> 32) * (uint32_t)(end - begin) >> 32);
    const uint64_t pivot = keys[chosen];
    keys[chosen] = keys[end - 1];
    int32_t middle = begin;
    for (int32_t i = begin; i < end - 1; i++) {
        const uint64_t key = keys[i];
        keys[i] = keys[middle];
        keys[middle] = key;
        middle += key > pivot;
    }
    keys[end - 1] = keys[middle];
    keys[middle] = pivot;
    return middle;
}

/* Moves the k largest keys to the front, with the smallest of them last. */
static inline void select_largest(uint64_t *keys, int32_t n_keys, int32_t k)
{
    for (int32_t begin = 0, end = n_keys; end - begin > 1;) {
        const int32_t middle = partition(keys, begin, end);
        if (middle == k - 1)
            return;
        if (middle < k)
            begin = middle + 1;
        else
            end = middle;
    }
}

/* Writes the keys of the best k tokens among those from `floor` up, and returns their number. */
static inline int32_t gather_keys(logit_row row, float floor, int32_t k, uint64_t *keys)
{
    const int64_t capacity = 2 * (int64_t)k + 64;
    int32_t n_keys = 0;
    for (int32_t token = 0; (token = next_at_least(row, token, floor)) < row.size; token++) {
        keys[n_keys++] = ps_sample_key(row.logits[token], token);
        if (n_keys == capacity) {
            select_largest(keys, n_keys, k);
            n_keys = k;
            floor = ps_sample_key_value(keys[k - 1]);
        }
    }
    if (n_keys > k)
        select_largest(keys, n_keys, k);
    return PS_MIN(n_keys, k);
}

static inline uint64_t largest_key(const uint64_t *keys, int32_t n_keys)
{
    uint64_t largest = 0;
    for (int32_t i = 0; i < n_keys; i++)
        largest = PS_MAX(largest, keys[i]);
    return largest;
}

/* Moves the keys above `bound` to the front, over the others, and counts them. */
static inline int32_t keep_above(uint64_t *keys, int32_t n_keys, uint64_t bound)
{
    int32_t n_kept = 0;
    for (int32_t i = 0; i < n_keys; i++) {
        const uint64_t key = keys[i];
        keys[n_kept] = key;
        n_kept += key > bound;
    }
    return n_kept;
}

/* Below the key of every token with this logit, and above those of smaller logits. */
static inline uint64_t key_under(float logit)
{
    return ps_sample_key(logit, -1);
}

#endif
