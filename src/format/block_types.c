#include "format/block_types.h"

#include <string.h>

#include "base/half.h"
#include "base/memory.h"
#include "format/checkpoint.h"

/* Blocks are read into the stack in pieces of this size, which stay in the second-level cache. */
enum { READ_BYTES = 32 << 10 };

float ps_e2m1_scale(uint8_t exponent)
{
    /* 2^(exponent - 128), of which the two smallest are subnormal. */
    return ps_bits_float(exponent < 2 ? 1u << (21 + exponent) : (uint32_t)(exponent - 1) << 23);
}

static float half_at(const uint8_t *bytes)
{
    return ps_f16_to_float((uint16_t)(bytes[0] | bytes[1] << 8));
}

/* The types store a field of each code in planes. Each `run` bytes of a plane hold 8 / width runs
 * of codes, the first in the lowest bits. This puts the field at bit `to_bit` of the codes, which
 * start afresh when that is 0. */
static inline __attribute__((always_inline)) void take_plane(const uint8_t *restrict plane,
                                                             int width, int run, int to_bit,
                                                             int n_codes, uint8_t *restrict codes)
{
    const int n_runs = n_codes / run;
#pragma GCC unroll 8
    for (int i = 0; i < n_runs; i++, codes += run) {
        const uint8_t *bytes = plane + i * width / 8 * run;
        for (int j = 0; j < run; j++) {
            const int field = bytes[j] >> i * width % 8 & ((1 << width) - 1);
            codes[j] = (uint8_t)(to_bit ? codes[j] | field << to_bit : field);
        }
    }
}

/* d, nibbles. Also IQ4_NL. */
static void decode_q4_0(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    to->scales[0] = half_at(block);
    to->biases[0] = 0;
    take_plane(block + 2, 4, 16, 0, 32, codes);
}

/* d, m, nibbles */
static void decode_q4_1(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    decode_q4_0(block + 2, codes, to);
    to->scales[0] = half_at(block);
    to->biases[0] = half_at(block + 2);
}

/* d, fifth bits, nibbles */
static void decode_q5_0(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    decode_q4_0(block + 4, codes, to);
    to->scales[0] = half_at(block);
    for (int i = 0; i < 4; i++, codes += 8) {
        /* Byte j of this keeps bit j, which the sum then carries to the byte's top. */
        const uint64_t bits = (block[2 + i] * UINT64_C(0x0101010101010101)) & 0x8040201008040201;
        uint64_t eight;
        memcpy(&eight, codes, sizeof eight);
        eight |= (bits + 0x7f7f7f7f7f7f7f7f) >> 3 & 0x1010101010101010;
        memcpy(codes, &eight, sizeof eight);
    }
}

/* d, m, fifth bits, nibbles */
static void decode_q5_1(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    decode_q5_0(block + 2, codes, to);
    to->scales[0] = half_at(block);
    to->biases[0] = half_at(block + 2);
}

/* d, signed bytes */
static void decode_q8_0(const uint8_t *restrict block, uint8_t *restrict codes,
                        const ps_weight_rows *to)
{
    for (int i = 0; i < 32; i++)
        codes[i] = block[2 + i] ^ 0x80;
    to->scales[0] = half_at(block);
    to->biases[0] = 0;
}

/* exponent, nibbles */
static void decode_mxfp4(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    to->scales[0] = ps_e2m1_scale(block[0]);
    to->biases[0] = 0;
    take_plane(block + 1, 4, 16, 0, 32, codes);
}

static void set_factors(const ps_weight_rows *to, int group, int of_scale, int of_bias)
{
    to->factors[group] = (ps_group_factors){(int8_t)of_scale, (int8_t)of_bias};
}

/* both factors in a byte, bit pairs, d, dmin */
static void decode_q2_k(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    for (int group = 0; group < 16; group++)
        set_factors(to, group, block[group] & 15, block[group] >> 4);
    take_plane(block + 16, 2, 32, 0, 256, codes);
    to->scales[0] = half_at(block + 80);
    to->biases[0] = -half_at(block + 82);
}

/* third bits, bit pairs, 6-bit factors, d */
static void decode_q3_k(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    uint8_t factors[16];
    take_plane(block + 32, 2, 32, 0, 256, codes);
    take_plane(block, 1, 32, 2, 256, codes);
    take_plane(block + 96, 4, 8, 0, 16, factors);
    take_plane(block + 104, 2, 4, 4, 16, factors);
    for (int group = 0; group < 16; group++)
        set_factors(to, group, factors[group] - 32, 0);
    to->scales[0] = half_at(block + 108);
    to->biases[0] = 0;
}

/* d, dmin, and 12 bytes with eight pairs of 6-bit factors. The last four pairs have their two
 * highest bits above the first four's. */
static void decode_k_header(const uint8_t *block, const ps_weight_rows *to)
{
    to->scales[0] = half_at(block);
    to->biases[0] = -half_at(block + 2);
    for (int i = 0; i < 4; i++) {
        const int scale = block[4 + i], bias = block[8 + i], nibbles = block[12 + i];
        set_factors(to, i, scale & 63, bias & 63);
        set_factors(to, i + 4, (nibbles & 15) | scale >> 6 << 4, nibbles >> 4 | bias >> 6 << 4);
    }
}

/* header, nibbles */
static void decode_q4_k(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    decode_k_header(block, to);
    take_plane(block + 16, 4, 32, 0, 256, codes);
}

/* header, fifth bits, nibbles */
static void decode_q5_k(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    decode_k_header(block, to);
    take_plane(block + 48, 4, 32, 0, 256, codes);
    take_plane(block + 16, 1, 32, 4, 256, codes);
}

/* nibbles, high bit pairs, signed factors, d */
static void decode_q6_k(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    take_plane(block, 4, 64, 0, 256, codes);
    take_plane(block + 128, 2, 32, 4, 256, codes);
    for (int group = 0; group < 16; group++)
        set_factors(to, group, (int8_t)block[192 + group], 0);
    to->scales[0] = half_at(block + 208);
    to->biases[0] = 0;
}

/* d, the factors' high bit pairs, their nibbles, the codes' nibbles */
static void decode_iq4_xs(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to)
{
    uint8_t factors[8];
    take_plane(block + 4, 4, 1, 0, 8, factors);
    take_plane(block + 2, 2, 1, 4, 8, factors);
    for (int group = 0; group < 8; group++)
        set_factors(to, group, factors[group] - 32, 0);
    take_plane(block + 8, 4, 16, 0, 256, codes);
    to->scales[0] = half_at(block);
    to->biases[0] = 0;
}

static const ps_block_type TYPES[] = {
    {"Q4_0", 2, 32, 18, {4, 32, PS_F16, PS_LEVELS_CENTRED, false}, decode_q4_0},
    {"Q4_1", 3, 32, 20, {4, 32, PS_F16, PS_LEVELS_UNSIGNED, false}, decode_q4_1},
    {"Q5_0", 6, 32, 22, {5, 32, PS_F16, PS_LEVELS_CENTRED, false}, decode_q5_0},
    {"Q5_1", 7, 32, 24, {5, 32, PS_F16, PS_LEVELS_UNSIGNED, false}, decode_q5_1},
    {"Q8_0", 8, 32, 34, {8, 32, PS_F16, PS_LEVELS_CENTRED, false}, decode_q8_0},
    {"Q2_K", 10, 256, 84, {2, 16, PS_F16, PS_LEVELS_UNSIGNED, true}, decode_q2_k},
    {"Q3_K", 11, 256, 110, {3, 16, PS_F16, PS_LEVELS_CENTRED, true}, decode_q3_k},
    {"Q4_K", 12, 256, 144, {4, 32, PS_F16, PS_LEVELS_UNSIGNED, true}, decode_q4_k},
    {"Q5_K", 13, 256, 176, {5, 32, PS_F16, PS_LEVELS_UNSIGNED, true}, decode_q5_k},
    {"Q6_K", 14, 256, 210, {6, 16, PS_F16, PS_LEVELS_CENTRED, true}, decode_q6_k},
    {"IQ4_NL", 20, 32, 18, {4, 32, PS_F16, PS_LEVELS_IQ4, false}, decode_q4_0},
    {"IQ4_XS", 23, 256, 136, {4, 32, PS_F16, PS_LEVELS_IQ4, true}, decode_iq4_xs},
    {"MXFP4", 39, 32, 17, {4, 32, PS_BF16, PS_LEVELS_E2M1, false}, decode_mxfp4},
};

const ps_block_type *ps_block_types(size_t *count)
{
    *count = PS_COUNT(TYPES);
    return TYPES;
}

const ps_block_type *ps_block_type_by_id(uint32_t id)
{
    for (size_t i = 0; i < PS_COUNT(TYPES); i++)
        if (TYPES[i].id == id)
            return &TYPES[i];
    return NULL;
}

ps_status ps_block_type_read(const ps_tensor *tensor, size_t first, size_t count, ps_weight_rows to,
                             ps_error *error)
{
    const ps_block_type *type = tensor->blocks;
    const size_t size = type->block_bytes, n_blocks = count / type->block_weights;
    const size_t stream_bytes = (size_t)type->block_weights * type->format.bits / 8;
    const size_t n_factors = ps_format_factors(type->format, type->block_weights);
    uint8_t blocks[READ_BYTES], codes[PS_WEIGHT_NEST];
    for (size_t done = 0, n_read; done < n_blocks; done += n_read) {
        n_read = PS_MIN(n_blocks - done, sizeof blocks / size);
        PS_TRY(ps_tensor_read(tensor, (first / type->block_weights + done) * size, n_read * size,
                              blocks, error));
        for (size_t i = 0; i < n_read; i++, to.scales++, to.biases++) {
            type->decode(blocks + i * size, codes, &to);
            ps_codes_pack(type->format.bits, codes, type->block_weights, to.values);
            to.values = (uint8_t *)to.values + stream_bytes;
            if (n_factors)
                to.factors += n_factors;
        }
    }
    return PS_OK;
}
