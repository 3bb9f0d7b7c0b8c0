/* Each random byte is a code or picks one of 256 prepared numbers, so that a model's worth of
 * weights takes seconds. */
#include "format/random.h"

#include <math.h>
#include <string.h>

#include "base/fp8.h"
#include "base/memory.h"

enum { LEVELS = 256, MEAN_FACTOR = 47 };

/* SplitMix64 */
static inline uint64_t next_word(uint64_t *state)
{
    uint64_t x = *state += 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

static uint64_t row_state(uint64_t seed, int32_t row)
{
    uint64_t state = next_word(&seed) + (uint64_t)row;
    return next_word(&state);
}

/* Parts that lie side by side differ. */
static uint64_t seed_of(const ps_weight_part *part)
{
    return part->seed + ((uint64_t)part->first_column << 32);
}

/* From -1 to 1, with a mean of 0 over the levels. */
static float level_value(uint64_t level)
{
    return ((float)(level % LEVELS) - (LEVELS - 1) / 2.f) / (LEVELS / 2.f);
}

/* Writes `count` items of `size` bytes from `table`. Inlined, the copies are single moves. */
static inline void pick(uint64_t state, const void *table, size_t size, size_t count, void *items)
{
    const char *choices = table;
    char *out = items;
    for (; count >= 8; count -= 8) {
        uint64_t word = next_word(&state);
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++, word >>= 8, out += size)
            memcpy(out, choices + word % LEVELS * size, size);
    }
    for (; count > 0; count--, out += size)
        memcpy(out, choices + next_word(&state) % LEVELS * size, size);
}

static void float_rows(const ps_weight_part *part, int32_t columns, int32_t first_row,
                       int32_t n_rows, char *values)
{
    const ps_float_type type = part->format.type;
    float floats[LEVELS];
    uint16_t halves[LEVELS];
    for (int level = 0; level < LEVELS; level++)
        floats[level] = level_value(level) * sqrtf(3.f / (float)columns);
    if (type != PS_F32)
        ps_floats_narrow(type, floats, LEVELS, halves);
    for (int32_t row = 0; row < n_rows; row++, values += columns * ps_float_type_bytes(type)) {
        const uint64_t state = row_state(seed_of(part), first_row + row);
        if (type == PS_F32)
            pick(state, floats, sizeof *floats, columns, values);
        else
            pick(state, halves, sizeof *halves, columns, values);
    }
}

static void round_levels(ps_float_type type, float *levels)
{
    union {
        float floats[LEVELS];
        uint16_t halves[LEVELS];
    } stored;
    ps_floats_narrow(type, levels, LEVELS, &stored);
    ps_floats_widen(type, &stored, LEVELS, levels);
}

static void fill_bytes(uint64_t *state, char *bytes, size_t size)
{
    for (size_t i = 0; i + 8 <= size; i += 8) {
        const uint64_t word = next_word(state);
        memcpy(bytes + i, &word, 8);
    }
    const uint64_t last = next_word(state);
    memcpy(bytes + size - size % 8, &last, size % 8);
}

/* A bias follows its scale, so that a group's mean stays near 0. Only the others have a sign. */
static void fill_factors(uint64_t *state, ps_weight_format format, ps_group_factors *factors,
                         size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const uint64_t word = next_word(state);
        const int size = MEAN_FACTOR - 16 + (int)(word & 31);
        factors[i] = format.levels == PS_LEVELS_UNSIGNED
                         ? (ps_group_factors){(int8_t)size, (int8_t)(size - 1 + (word >> 8) % 3)}
                         : (ps_group_factors){(int8_t)(word & 32 ? -size : size), 0};
    }
}

/* Of levels that are all as likely. */
static float level_variance(ps_weight_format format)
{
    const float n_codes = (float)(1 << format.bits);
    const int8_t *table = ps_levels_table(format.levels);
    float squares = 0;
    for (int code = 0; table && code < 16; code++)
        squares += (float)(table[code] * table[code]);
    return table ? squares / 16 : (n_codes * n_codes - 1) / 12;
}

static void code_rows(const ps_weight_part *part, int32_t columns, int32_t first_row,
                      int32_t n_rows, const ps_weight_rows *rows)
{
    const ps_weight_format format = part->format;
    const float n_codes = (float)(1 << format.bits);
    const float step =
        sqrtf(1 / level_variance(format) / (float)columns) / (format.nested ? MEAN_FACTOR : 1);
    float scales[LEVELS], biases[LEVELS];
    for (int level = 0; level < LEVELS; level++) {
        /* Levels pair up with opposite signs. No bias is a fixed multiple of its scale. */
        const int pair = level & ~1;
        scales[level] = step * (1 + level_value(pair) / 2) * (level & 1 ? -1.f : 1.f);
        biases[level] = -scales[level] * (n_codes - 1) / 2 * (1 + level_value(pair * 37u) / 8);
        if (format.levels != PS_LEVELS_UNSIGNED)
            biases[level] = 0;
        if (format.levels == PS_LEVELS_E2M1)
            scales[level] = exp2f(roundf(log2f(fabsf(scales[level]))));
    }
    round_levels(format.type, scales);
    round_levels(format.type, biases);

    const size_t n_groups = ps_format_scales(format, columns);
    const size_t n_factors = ps_format_factors(format, columns);
    const size_t size = ps_format_value_bytes(format, columns);
    for (int32_t row = 0; row < n_rows; row++) {
        uint64_t state = row_state(seed_of(part), first_row + row);
        const uint64_t group_state = next_word(&state);
        pick(group_state, scales, sizeof *scales, n_groups, rows->scales + row * n_groups);
        pick(group_state, biases, sizeof *biases, n_groups, rows->biases + row * n_groups);
        fill_bytes(&state, (char *)rows->values + row * size, size);
        if (format.nested)
            fill_factors(&state, format, rows->factors + row * n_factors, n_factors);
    }
}

static void fp8_rows(const ps_weight_part *part, int32_t columns, int32_t first_row, int32_t n_rows,
                     const ps_weight_rows *rows)
{
    uint8_t codes[LEVELS];
    float scales[LEVELS];
    for (int level = 0; level < LEVELS; level++) {
        const bool is_subnormal = level % 31 == 0;
        codes[level] = ps_float_to_fp8(level_value(level) * (is_subnormal ? 0x1p-6f : PS_FP8_MAX));
        scales[level] = sqrtf(3.f / (float)columns) / PS_FP8_MAX * (1 + level_value(level) / 2);
    }
    const size_t n_groups = columns / part->format.group_size;
    memset(rows->biases, 0, n_rows * n_groups * sizeof *rows->biases);
    for (int32_t row = 0; row < n_rows; row++) {
        uint64_t state = row_state(seed_of(part), first_row + row);
        pick(next_word(&state), scales, sizeof *scales, n_groups, rows->scales + row * n_groups);
        pick(state, codes, 1, columns, (char *)rows->values + (size_t)row * columns);
    }
}

void ps_random_rows(const ps_weight_part *part, int32_t columns, int32_t first_row, int32_t n_rows,
                    const ps_weight_rows *rows)
{
    if (part->format.type == PS_E4M3)
        fp8_rows(part, columns, first_row, n_rows, rows);
    else if (part->format.bits)
        code_rows(part, columns, first_row, n_rows, rows);
    else
        float_rows(part, columns, first_row, n_rows, rows->values);
}

void ps_random_vector(uint64_t seed, float centre, float spread, int32_t size, float *values)
{
    uint64_t state = row_state(seed, 0);
    for (int32_t i = 0; i < size; i++)
        values[i] = centre + spread * level_value(next_word(&state));
}
