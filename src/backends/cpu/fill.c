/* A benchmark's stand-in for the cache of a long prompt. */
#include <string.h>

#include "backends/cpu/cpu.h"
#include "backends/sampling.h"

/* Every pair of bytes is a float16 of either sign from 0.125 to 2, and every byte a finite FP8. */
static const uint64_t KEPT_BITS = 0x8ff78ff78ff78ff7, SET_BITS = 0x3000300030003000;

static void fill_page(void *context, int32_t page, int32_t thread)
{
    (void)thread;
    const ps_cpu *cpu = context;
    const ps_cpu_memory *memory = &cpu->memory;
    const size_t first = page * memory->page_elements;
    uint16_t *elements = (uint16_t *)memory->cache.base + first;
    for (size_t i = 0; i < memory->page_elements; i += sizeof(uint64_t) / sizeof *elements) {
        const uint64_t word = (ps_sample_mix(first + i) & KEPT_BITS) | SET_BITS;
        memcpy(elements + i, &word, sizeof word);
    }
    for (int32_t op = 0; op < cpu->plan->n_ops; op++)
        for (int32_t i = 0; i < PS_PAGE_TOKENS && cpu->plan->ops[op].kind == PS_OP_INDEXER; i++)
            ((float *)(elements + memory->part_offsets[op]))[i] = 1.f / 128;
}

ps_status ps_cpu_fill_cache(ps_backend *backend, ps_error *error)
{
    (void)error;
    ps_cpu *cpu = (ps_cpu *)backend;
    const size_t page_bytes = cpu->memory.page_elements * sizeof(uint16_t);
    if (page_bytes)
        ps_pool_run(cpu->pool, fill_page, cpu, (int32_t)(cpu->memory.cache.size / page_bytes));
    return PS_OK;
}
