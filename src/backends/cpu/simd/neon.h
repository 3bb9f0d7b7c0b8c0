/* What the three sets for 64-bit Arm share. They differ only in how they take exact integer sums,
 * so they give the same bits. CMakeLists.txt gives each file its -march. */
#ifndef PS_BACKENDS_CPU_SIMD_NEON_H
#define PS_BACKENDS_CPU_SIMD_NEON_H

#include <arm_neon.h>

#define LANES 4
#define TARGET
#define DOTS_BY_ROWS
#include "backends/cpu/simd/vector.h"

INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c)
{
    return vfmaq_f32(c, a, b);
}

/* Neither of NEON's two maxima treats NaN that way. */
INLINE vfloat v_max(vfloat a, vfloat b)
{
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

INLINE vword v_max_words(vword a, vword b)
{
    return vmaxq_u32(a, b);
}

INLINE vfloat v_load_f16(const void *halves)
{
    float16x4_t values;
    memcpy(&values, halves, sizeof values);
    return vcvt_f32_f16(values);
}

INLINE void v_store_f16(uint16_t *halves, vfloat values)
{
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

/* Each code goes to the top of its lane, and is converted as a number with 24 bits of fraction. */
INLINE vfloat v_load_int8(const int8_t *codes)
{
    const vword places = {0x00ffffff, 0x01ffffff, 0x02ffffff, 0x03ffffff};
    uint8x16_t bytes; /* with intrinsics, GCC spends another instruction on the unused twelve */
    __asm__("ldr %s0, %1" : "=w"(bytes) : "m"(*(const int8_t(*)[LANES])codes));
    const uint8x16_t tops = vqtbl1q_u8(bytes, (uint8x16_t)places);
    return vcvtq_n_f32_s32((int32x4_t)tops, 24);
}

INLINE void v_store_int8(void *to, vword values)
{
    const uint8x8_t bytes = vqtbl1_u8((uint8x16_t)values, vcreate_u8(0x0c080400));
    memcpy(to, &bytes, LANES);
}

INLINE vword v_look_up(const uint8_t table[16], vword codes)
{
    return (vword)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
}

INLINE float v_sum(vfloat values)
{
    return vaddvq_f32(values);
}

INLINE float v_largest(vfloat values)
{
    return vmaxnmvq_f32(values);
}

INLINE uint32_t v_largest_word(vword words)
{
    return vmaxvq_u32(words);
}

#endif
