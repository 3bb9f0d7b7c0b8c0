/* Numbers byte strings from 0, in the order of their first coming, so that equal ones share an id.
 */
#ifndef PS_TEXT_GRAMMAR_INTERN_H
#define PS_TEXT_GRAMMAR_INTERN_H

#include "base/memory.h"

#define PS_NO_ID UINT32_MAX

typedef struct {
    uint32_t offset, size, hash;
    uint32_t note; /* the owner's; PS_NO_ID at first */
} ps_interned;

/* Starts as {0}. Its owner keeps it far below 4 GB. */
typedef struct {
    char *bytes; /* each string starts at a multiple of 4 */
    ps_interned *entries;
    uint32_t *slots; /* [n_slots], a hash table of id + 1 */
    size_t n_bytes, bytes_capacity, count, capacity, n_slots;
    uint64_t seed; /* random, so that no input can be made to collide */
} ps_interner;

/* PS_NO_ID without memory. The string must not lie in the interner itself. */
uint32_t ps_intern(ps_interner *interner, const void *bytes, size_t size);
size_t ps_interner_bytes(const ps_interner *interner);
void ps_interner_free(ps_interner *interner);

/* Valid until the next ps_intern. */
static inline const void *ps_interner_get(const ps_interner *interner, uint32_t id)
{
    return interner->bytes + interner->entries[id].offset;
}

#endif
