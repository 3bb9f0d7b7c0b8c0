/* How weight.h's formats store numbers. */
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

ps_weight_format ps_weight_common_format(ps_weight_format a, ps_weight_format b)
{
    if (ps_weight_formats_equal(a, b))
        return a;
    if (!a.bits || !b.bits || (a.type == PS_E4M3) != (b.type == PS_E4M3))
        return (ps_weight_format){.type = PS_F32};
    return (ps_weight_format){PS_MAX(a.bits, b.bits), PS_MIN(a.group_size, b.group_size),
                              a.type == b.type ? a.type : PS_F32};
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

void ps_codes_pack(int32_t bits, const uint8_t *codes, size_t count, uint8_t *stream)
{
    for (size_t first = 0; first < count; first += 8, stream += bits) {
        uint64_t word = 0;
        for (int i = 0; i < 8; i++)
            word |= (uint64_t)codes[first + i] << bits * i;
        for (int32_t i = 0; i < bits; i++, word >>= 8)
            stream[i] = (uint8_t)word;
    }
}
