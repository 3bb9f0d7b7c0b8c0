#include "text/grammar/intern.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/system.h"

static bool grow_slots(ps_interner *interner)
{
    const size_t n_slots = PS_MAX(2 * interner->n_slots, 64);
    uint32_t *slots = calloc(n_slots, sizeof *slots);
    if (!slots)
        return false;
    if (!interner->n_slots)
        interner->seed = ps_system_random();
    for (uint32_t id = 0; id < interner->count; id++) {
        size_t slot = interner->entries[id].hash & (n_slots - 1);
        while (slots[slot])
            slot = (slot + 1) & (n_slots - 1);
        slots[slot] = id + 1;
    }
    free(interner->slots);
    interner->slots = slots;
    interner->n_slots = n_slots;
    return true;
}

uint32_t ps_intern(ps_interner *interner, const void *bytes, size_t size)
{
    if (2 * interner->count >= interner->n_slots && !grow_slots(interner))
        return PS_NO_ID;
    const uint32_t hash = ps_hash_bytes(interner->seed, bytes, size);
    size_t slot = hash & (interner->n_slots - 1);
    for (; interner->slots[slot]; slot = (slot + 1) & (interner->n_slots - 1)) {
        const uint32_t id = interner->slots[slot] - 1;
        if (interner->entries[id].hash == hash && interner->entries[id].size == size &&
            (!size || !memcmp(ps_interner_get(interner, id), bytes, size)))
            return id;
    }

    const size_t end = interner->n_bytes + PS_ROUND_UP(size, sizeof(uint32_t));
    if (!ps_array_reserve(&interner->bytes, &interner->bytes_capacity, end + 1, 1) ||
        !ps_array_reserve(&interner->entries, &interner->capacity, interner->count + 1,
                          sizeof *interner->entries))
        return PS_NO_ID;
    if (size)
        memcpy(interner->bytes + interner->n_bytes, bytes, size);
    interner->entries[interner->count] = (ps_interned){interner->n_bytes, size, hash, PS_NO_ID};
    interner->n_bytes = end;
    interner->slots[slot] = interner->count + 1;
    return interner->count++;
}

size_t ps_interner_bytes(const ps_interner *interner)
{
    return interner->bytes_capacity + interner->capacity * sizeof *interner->entries +
           interner->n_slots * sizeof *interner->slots;
}

void ps_interner_free(ps_interner *interner)
{
    free(interner->bytes);
    free(interner->entries);
    free(interner->slots);
    *interner = (ps_interner){0};
}
