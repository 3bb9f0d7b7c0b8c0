/* How weight.h's formats store numbers. */
#include "base/fp8.h"
#include "base/half.h"
#include "base/memory.h"
#include "format/weight.h"

ps_status ps_weight_check_affine(int64_t bits, int64_t group_size, ps_error *error)
{
    if (!ps_weight_bits_are_valid(bits))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "bits must be 2, 3, 4, 5, 6 or 8, not %lld",
                       (long long)bits);
    if (!ps_weight_group_is_valid(group_size))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the group size must be 32, 64 or 128, not %lld",
                       (long long)group_size);
    return PS_OK;
}

const int8_t *ps_levels_table(ps_levels levels)
{
    static const int8_t iq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
    static const int8_t e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return levels == PS_LEVELS_IQ4 ? iq4 : levels == PS_LEVELS_E2M1 ? e2m1 : NULL;
}

int32_t ps_format_level(ps_weight_format format, int32_t code)
{
    const int8_t *table = ps_levels_table(format.levels);
    if (table)
        return table[code];
    return format.levels == PS_LEVELS_CENTRED ? code - (1 << format.bits) / 2 : code;
}

/* The bits of unsigned codes that span the format's levels. */
static int32_t unsigned_bits(ps_weight_format format)
{
    return format.levels == PS_LEVELS_IQ4 ? 8 : format.levels == PS_LEVELS_E2M1 ? 5 : format.bits;
}

ps_weight_format ps_weight_common_format(ps_weight_format a, ps_weight_format b)
{
    const ps_weight_format floats = {.type = PS_F32};
    if (ps_weight_formats_equal(a, b))
        return a;
    if (!a.bits || !b.bits || (a.type == PS_E4M3) != (b.type == PS_E4M3))
        return floats;
    ps_weight_format common = {.bits = PS_MAX(unsigned_bits(a), unsigned_bits(b)),
                               .group_size = PS_MIN(a.group_size, b.group_size),
                               .type = a.type == b.type ? a.type : PS_F32,
                               .nested = a.nested && b.nested};
    /* Only the nested widths that GGUF has get kernels. */
    if (common.group_size == 16) {
        common.bits = common.bits <= 3 ? common.bits : PS_MAX(common.bits, 6);
        return common.nested && common.bits <= 6 ? common : floats;
    }
    common.nested &= common.bits <= 5;
    if (!common.nested && (a.nested || b.nested))
        common.type = PS_F32;
    return common;
}

size_t ps_format_value_bytes(ps_weight_format format, size_t count)
{
    return format.bits ? count * format.bits / 8 : count * ps_float_type_bytes(format.type);
}

size_t ps_float_type_bytes(ps_float_type type)
{
    return type == PS_F32 ? sizeof(float) : sizeof(uint16_t);
}

void ps_floats_widen(ps_float_type type, const void *stored, size_t count, float *floats)
{
    const uint16_t *halves = stored;
    if (type == PS_F32)
        memcpy(floats, stored, count * sizeof *floats);
    else if (type == PS_F16)
        for (size_t i = 0; i < count; i++)
            floats[i] = ps_f16_to_float(halves[i]);
    else
        for (size_t i = 0; i < count; i++)
            floats[i] = ps_bf16_to_float(halves[i]);
}

void ps_floats_narrow(ps_float_type type, const float *floats, size_t count, void *stored)
{
    uint16_t *halves = stored;
    if (type == PS_F32)
        memcpy(stored, floats, count * sizeof *floats);
    else if (type == PS_F16)
        for (size_t i = 0; i < count; i++)
            halves[i] = ps_float_to_f16(floats[i]);
    else
        for (size_t i = 0; i < count; i++)
            halves[i] = ps_float_to_bf16(floats[i]);
}

/* Eight codes fill `bits` bytes exactly. */

void ps_codes_unpack(int32_t bits, const uint8_t *stream, size_t count, uint8_t *codes)
{
    for (size_t first = 0; first < count; first += 8, stream += bits) {
        uint64_t word = 0;
        for (int32_t i = 0; i < bits; i++)
            word |= (uint64_t)stream[i] << 8 * i;
        for (int i = 0; i < 8; i++, word >>= bits)
            codes[first + i] = (uint8_t)(word & ((1u << bits) - 1));
    }
}

static inline __attribute__((always_inline)) void pack_codes(int bits, const uint8_t *codes,
                                                             size_t count, uint8_t *stream)
{
    for (size_t first = 0; first < count; first += 8, stream += bits) {
        uint64_t word;
        memcpy(&word, codes + first, sizeof word);
        word = (word & 0x00ff00ff00ff00ff) | (word >> 8 & 0x00ff00ff00ff00ff) << bits;
        word = (word & 0x0000ffff0000ffff) | (word >> 16 & 0x0000ffff0000ffff) << 2 * bits;
        word = (word & 0xffffffff) | word >> 32 << 4 * bits;
        memcpy(stream, &word, bits);
    }
}

/* Loading GGUF spends its time here, so the common widths get copies with constant shifts. */
void ps_codes_pack(int32_t bits, const uint8_t *codes, size_t count, uint8_t *stream)
{
    if (bits == 4)
        pack_codes(4, codes, count, stream);
    else if (bits == 5)
        pack_codes(5, codes, count, stream);
    else if (bits == 6)
        pack_codes(6, codes, count, stream);
    else if (bits == 8)
        memcpy(stream, codes, count);
    else
        pack_codes(bits, codes, count, stream);
}

size_t ps_rows_bytes(ps_weight_format format, size_t count)
{
    return 2 * sizeof(float) * ps_format_scales(format, count) +
           sizeof(ps_group_factors) * ps_format_factors(format, count) +
           ps_format_value_bytes(format, count);
}

ps_weight_rows ps_rows_place(ps_weight_format format, size_t count, void *memory)
{
    ps_weight_rows rows = {.scales = memory};
    rows.biases = rows.scales + ps_format_scales(format, count);
    rows.factors = (ps_group_factors *)(rows.biases + ps_format_scales(format, count));
    rows.values = rows.factors + ps_format_factors(format, count);
    return rows;
}

ps_weight_rows ps_rows_skip(ps_weight_format format, ps_weight_rows rows, size_t count)
{
    rows.values = (char *)rows.values + ps_format_value_bytes(format, count);
    if (format.bits) {
        rows.scales += ps_format_scales(format, count);
        rows.biases += ps_format_scales(format, count);
    }
    if (format.nested)
        rows.factors += ps_format_factors(format, count);
    return rows;
}

/* The group that some weights lie in. */
typedef struct {
    uint8_t codes[128]; /* of those weights */
    float scale, bias;  /* before the factors */
    ps_group_factors factors;
} group;

static void read_group(ps_weight_format format, const ps_weight_rows *rows, size_t first,
                       size_t count, group *to)
{
    ps_codes_unpack(format.bits, (const uint8_t *)rows->values + first * format.bits / 8, count,
                    to->codes);
    to->scale = rows->scales[ps_format_scales(format, first)];
    to->bias = rows->biases[ps_format_scales(format, first)];
    to->factors =
        format.nested ? rows->factors[first / format.group_size] : (ps_group_factors){1, 1};
}

void ps_rows_dequantise(ps_weight_format format, const ps_weight_rows *rows, size_t count,
                        float *floats)
{
    float levels[256];
    for (int32_t code = 0; code < 1 << format.bits; code++)
        levels[code] = format.type == PS_E4M3 ? ps_fp8_to_float((uint8_t)code)
                                              : (float)ps_format_level(format, code);
    for (size_t first = 0; first < count; first += format.group_size) {
        group read;
        read_group(format, rows, first, format.group_size, &read);
        const float scale = read.scale * (float)read.factors.of_scale;
        const float bias = read.bias * (float)read.factors.of_bias;
        for (int32_t i = 0; i < format.group_size; i++)
            floats[first + i] = scale * levels[read.codes[i]] + bias;
    }
}

/* Levels that have a sign become unsigned codes, and a bias of a power of two times the scale. */
void ps_rows_widen(ps_weight_format from, const ps_weight_rows *in, size_t count,
                   ps_weight_format to, const ps_weight_rows *out)
{
    const int32_t offset = from.levels == to.levels ? 0 : (1 << unsigned_bits(from)) / 2;
    for (size_t first = 0; first < count; first += to.group_size) {
        group read;
        read_group(from, in, first, to.group_size, &read);
        if (offset) {
            for (int32_t i = 0; i < to.group_size; i++)
                read.codes[i] = (uint8_t)(ps_format_level(from, read.codes[i]) + offset);
            read.bias = (float)-offset * read.scale;
            read.factors.of_bias = read.factors.of_scale;
        }
        if (to.nested) {
            out->factors[first / to.group_size] = read.factors;
        } else {
            read.scale *= (float)read.factors.of_scale;
            read.bias *= (float)read.factors.of_bias;
        }
        out->scales[ps_format_scales(to, first)] = read.scale;
        out->biases[ps_format_scales(to, first)] = read.bias;
        ps_codes_pack(to.bits, read.codes, to.group_size,
                      (uint8_t *)out->values + first * to.bits / 8);
    }
}
