/* A benchmark's stand-in for the cache of a long prompt. */
#include <string.h>

#include "backends/cpu/cpu.h"
#include "backends/sampling.h"
#include "base/half.h"

/* Every pair of bytes is a float16 of either sign from 0.125 to 2, and every byte a finite FP8. */
static const uint64_t KEPT_BITS = 0x8ff78ff78ff78ff7, SET_BITS = 0x3000300030003000;

/* It brings 8-bit codes into that range too. */
static const float SCALE = 1.f / 128;

static void set_block_scales(ps_cache_type type, int32_t head_size, uint16_t *side)
{
    ps_cpu_cache_block *block = (ps_cpu_cache_block *)side;
    for (int32_t first = 0; type == PS_CACHE_Q8 && first < head_size;
         first += PS_CACHE_GROUP, block++)
        for (int32_t i = 0; i < PS_PAGE_TOKENS; i++)
            block->scales[i] = ps_float_to_f16(SCALE);
}

static void set_scales(const ps_op *op, int32_t lanes, uint16_t *part)
{
    if (op->kind == PS_OP_INDEXER) {
        for (int32_t i = 0; i < PS_PAGE_TOKENS; i++)
            ((float *)part)[i] = SCALE;
    } else if (op->kind == PS_OP_ATTENTION) {
        const ps_attention_op *heads = &op->attention;
        for (int32_t i = 0; i < heads->n_kv_heads;
             i++, part += ps_cpu_head_elements(heads, lanes)) {
            set_block_scales(heads->key_type, heads->head_size, part);
            set_block_scales(heads->value_type, heads->head_size,
                             part + ps_cpu_key_elements(heads));
        }
    }
}

static void fill_part(const ps_cpu *cpu, int32_t op, int32_t page)
{
    const ps_cpu_page_part *part = &cpu->memory.parts[op];
    const size_t first = part->offset + page * part->page_stride;
    uint16_t *elements = (uint16_t *)cpu->memory.cache.base + first;
    for (size_t i = 0; i < part->size; i += sizeof(uint64_t) / sizeof *elements) {
        const uint64_t word = (ps_sample_mix(first + i) & KEPT_BITS) | SET_BITS;
        memcpy(elements + i, &word, sizeof word);
    }
    set_scales(&cpu->plan->ops[op], cpu->kernels->lanes, elements);
}

/* The page of this number, and the window page. */
static void fill_pages(void *context, int32_t page, int32_t thread)
{
    (void)thread;
    const ps_cpu *cpu = context;
    for (int32_t op = 0; op < cpu->plan->n_ops; op++)
        if (ps_op_has_pages(&cpu->plan->ops[op]) && page < cpu->memory.parts[op].n_pages)
            fill_part(cpu, op, page);
}

ps_status ps_cpu_fill_cache(ps_backend *backend, ps_error *error)
{
    (void)error;
    ps_cpu *cpu = (ps_cpu *)backend;
    int32_t n_pages = 0;
    for (int32_t op = 0; op < cpu->plan->n_ops; op++)
        n_pages = PS_MAX(n_pages, cpu->memory.parts[op].n_pages);
    ps_pool_run(cpu->pool, fill_pages, cpu, n_pages);
    return PS_OK;
}
