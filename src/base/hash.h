/* Hashes for tables of outside input. With a seed from ps_system_random, whoever writes the input
 * can't aim it at one part of the table. */
#ifndef PS_BASE_HASH_H
#define PS_BASE_HASH_H

#include <stdint.h>
#include <string.h>

static inline uint64_t ps_hash_word(uint64_t seed, uint64_t word)
{
    const __uint128_t product = (__uint128_t)(seed ^ word) * 0x9E3779B97F4A7C15u;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint32_t ps_hash_bytes(uint64_t seed, const void *bytes, size_t size)
{
    const unsigned char *at = bytes;
    uint64_t hash = seed + size, word;
    for (; size >= sizeof word; size -= sizeof word, at += sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = ps_hash_word(hash, word);
    }
    for (word = 0; size; size--)
        word = word << 8 | *at++;
    return (uint32_t)ps_hash_word(hash, word);
}

#endif
