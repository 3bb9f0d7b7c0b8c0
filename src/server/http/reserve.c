#include "server/http/reserve.h"

#include <event2/event.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* A slot holds one read from a socket, with libevent's books. A request takes about 40. */
enum { N_SLOTS = 2048, SLOT_BYTES = 8192 };

static alignas(max_align_t) char slots[N_SLOTS][SLOT_BYTES];
static atomic_bool is_taken[N_SLOTS];

/* N_SLOTS or more for a block from the heap. */
static size_t slot_of(const void *block)
{
    return ((uintptr_t)block - (uintptr_t)slots) / SLOT_BYTES;
}

static void *take_slot(size_t size)
{
    for (size_t i = 0; size <= SLOT_BYTES && i < N_SLOTS; i++)
        if (!atomic_exchange(&is_taken[i], true))
            return slots[i];
    return NULL;
}

static void *allocate(size_t size)
{
    void *block = malloc(size);
    return block ? block : take_slot(size);
}

/* A block on the heap stays there. Only tables grow, and libevent reports it when they can't. */
static void *resize(void *block, size_t size)
{
    if (slot_of(block) >= N_SLOTS)
        return block ? realloc(block, size) : allocate(size);
    void *moved = allocate(size);
    if (moved) {
        memcpy(moved, block, PS_MIN(size, SLOT_BYTES));
        ps_reserve_free(block);
    }
    return moved;
}

void ps_reserve_free(void *block)
{
    if (slot_of(block) < N_SLOTS)
        is_taken[slot_of(block)] = false;
    else
        free(block);
}

void ps_reserve_lend_to_libevent(void)
{
    event_set_mem_functions(allocate, resize, ps_reserve_free);
}
