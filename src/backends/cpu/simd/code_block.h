/* A block of a tile's codes times a run of rows. Within a block the sums are integers, and exact.
 */
#ifndef PS_BACKENDS_CPU_SIMD_CODE_BLOCK_H
#define PS_BACKENDS_CPU_SIMD_CODE_BLOCK_H

#include "backends/cpu/simd/rows.h"

typedef vfloat tile_sums[2];

/* `width` bits of each code of a quad, moved up to bit `shift` of its byte. */
INLINE vword plane_quad(int width, int shift, int quad, const uint8_t *plane)
{
    const vword words = v_load_words(plane + quad * width / 8 * VECTOR_BYTES);
    const int at = quad * width % 8;
    const vword moved = at >= shift ? words >> (at - shift) : words << (shift - at);
    return moved & (0x01010101u * ((1u << width) - 1) << shift);
}

INLINE vword load_quad(int bits, int quad, const uint8_t *block)
{
    const int low = ps_cpu_low_bits(bits);
    const vword codes = plane_quad(low, 0, quad, block);
    if (low == bits)
        return codes;
    return codes | plane_quad(bits - low, low, quad, block + low * VECTOR_BYTES);
}

INLINE const ps_cpu_block_header *block_header(ps_cpu_input_type type, const uint8_t *inputs, int r)
{
    return (const ps_cpu_block_header *)(inputs + r * ps_cpu_block_bytes(type));
}

/* A block of each strip of a tile, or a half of one. */
typedef struct {
    int bits, first_quad, n_quads;
    const uint8_t *table; /* NULL, or what each code stands for */
} block_part;

#ifdef DOTS_BY_ROWS

enum { HAS_SHORT_SUMS = false };

/* Hides where a pointer leads. The compiler would otherwise keep the first strip's inputs for the
 * second, and has no registers for them. */
INLINE const uint8_t *read_afresh(const uint8_t *bytes)
{
    __asm__ volatile("" : "+r"(bytes));
    return bytes;
}

INLINE void dot_rows(ps_cpu_input_type type, int n_rows, const strip_codes *codes,
                     const uint8_t *integers, vword dots[2])
{
    if (n_rows == 1)
        dots[0] = v_dot_row(type, codes, integers);
#ifdef LEAST_PAIRED_RUN
    else
        v_dot_pair(type, codes, integers, dots);
#endif
}

/* A strip's codes stay in registers, beside all the sums, while the rows pass. */
INLINE void add_block(ps_cpu_input_type type, block_part part, int n_rows, const uint8_t *block,
                      size_t half, const vfloat scales[2], const uint8_t *inputs, tile_sums *sums)
{
    const int at_once = pairs_rows(n_rows) ? 2 : 1;
    UNROLL
    for (int v = 0; v < 2; v++) {
        strip_codes codes;
        codes.first_quad = part.first_quad;
        codes.end_quad = part.first_quad + part.n_quads;
        codes.are_wide = part.bits == 8 || (part.table && type == PS_CPU_INT16);
        UNROLL
        for (int quad = codes.first_quad; quad < codes.end_quad; quad++) {
            const vword stored = load_quad(part.bits, quad, block + v * half);
            codes.quads[quad] = part.table ? v_look_up(part.table, stored) : stored;
        }
        const uint8_t *rows = n_rows > 1 ? read_afresh(inputs) : inputs;
        UNROLL
        for (int first = 0; first < n_rows; first += at_once) {
            vword dots[2];
            const ps_cpu_block_header *header = block_header(type, rows, first);
            dot_rows(type, at_once, &codes, (const uint8_t *)(header + 1), dots);
            UNROLL
            for (int r = first; r < first + at_once; r++)
                sums[r][v] = v_fma(v_from_int(dots[r - first]),
                                   scales[v] * block_header(type, rows, r)->scale, sums[r][v]);
        }
    }
}

#else

/* A table's levels reach 24 beside int8s, so v_dot4 can take only half a block of them. */
enum { HAS_SHORT_SUMS = true };

/* Adds the products of `codes` with one word of each row's inputs. */
INLINE void add_dots(ps_cpu_input_type type, int n_rows, vword first_codes, vword second_codes,
                     const uint8_t *inputs, vword dots[][2])
{
    UNROLL
    for (int r = 0; r < n_rows; r++) {
        const vword input = v_splat_word(inputs + r * ps_cpu_block_bytes(type));
        if (type == PS_CPU_INT8) {
            dots[r][0] = v_dot4(dots[r][0], first_codes, input);
            dots[r][1] = v_dot4(dots[r][1], second_codes, input);
        } else {
            dots[r][0] = v_dot2(dots[r][0], first_codes, input);
            dots[r][1] = v_dot2(dots[r][1], second_codes, input);
        }
    }
}

INLINE void add_block(ps_cpu_input_type type, block_part part, int n_rows, const uint8_t *block,
                      size_t half, const vfloat scales[2], const uint8_t *inputs, tile_sums *sums)
{
    const uint8_t *integers = inputs + sizeof(ps_cpu_block_header);
    vword dots[RUN][2];
    UNROLL
    for (int r = 0; r < n_rows; r++)
        dots[r][0] = dots[r][1] = (vword){0};
    UNROLL
    for (int quad = part.first_quad; quad < part.first_quad + part.n_quads; quad++) {
        vword first = load_quad(part.bits, quad, block);
        vword second = load_quad(part.bits, quad, block + half);
        if (part.table) {
            first = v_look_up(part.table, first);
            second = v_look_up(part.table, second);
        }
        if (type == PS_CPU_INT8) {
            add_dots(type, n_rows, first, second, integers + 4 * quad, dots);
        } else {
            add_dots(type, n_rows, first & 0x00ff00ff, second & 0x00ff00ff, integers + 8 * quad,
                     dots);
            add_dots(type, n_rows, (vword)((vhalves)first >> 8), (vword)((vhalves)second >> 8),
                     integers + 8 * quad + 4, dots);
        }
    }
    UNROLL
    for (int r = 0; r < n_rows; r++) {
        const float input_scale = block_header(type, inputs, r)->scale;
        UNROLL
        for (int v = 0; v < 2; v++) {
            const vword dot = type == PS_CPU_INT8 ? v_dot4_total(dots[r][v]) : dots[r][v];
            sums[r][v] = v_fma(v_from_int(dot), scales[v] * input_scale, sums[r][v]);
        }
    }
}

#endif

#endif
