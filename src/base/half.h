/* float16 and bfloat16 in portable C, rounding to nearest even. */
#ifndef PS_BASE_HALF_H
#define PS_BASE_HALF_H

#include <stdint.h>
#include <string.h>

static inline uint32_t ps_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float ps_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float ps_bf16_to_float(uint16_t half)
{
    return ps_bits_float((uint32_t)half << 16);
}

static inline uint16_t ps_float_to_bf16(float value)
{
    const uint32_t bits = ps_float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40); /* rounding could turn a NaN into infinity */
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float ps_f16_to_float(uint16_t half)
{
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fffu;
    if (magnitude < 0x400)
        return ps_bits_float(sign | ps_float_bits((float)magnitude * 0x1p-24f));
    const uint32_t exponent_shift = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return ps_bits_float(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

static inline uint16_t ps_float_to_f16(float value)
{
    const uint32_t sign = ps_float_bits(value) >> 16 & 0x8000;
    const uint32_t magnitude = ps_float_bits(value) & 0x7fffffff;
    if (magnitude >= ps_float_bits(65520.0f))
        return (uint16_t)(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (magnitude < ps_float_bits(0x1p-14f)) /* floats next to 0.5 are 2^-24 apart, as here */
        return (uint16_t)(sign | (ps_float_bits(ps_bits_float(magnitude) + 0.5f) & 0x7ff));
    const uint32_t rounded = magnitude + 0xfff + (magnitude >> 13 & 1);
    return (uint16_t)(sign | (rounded - ((127u - 15) << 23)) >> 13);
}

#endif
