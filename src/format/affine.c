#include "format/affine.h"

#include <math.h>

#include "base/memory.h"

enum { MAX_GROUP_SIZE = 128 };

/* Code 0 is the extreme of larger magnitude, exactly. The step is then adjusted so that zero, too,
 * has a code of its own. */
static void choose_grid(float min, float max, float max_code, float *scale, float *bias)
{
    const bool starts_at_min = fabsf(min) > fabsf(max);
    const float step = fmaxf((max - min) / max_code, 1e-7f) * (starts_at_min ? 1.f : -1.f);
    const float edge = starts_at_min ? min : max, steps_to_edge = rintf(edge / step);
    *scale = steps_to_edge != 0 ? edge / steps_to_edge : step;
    *bias = steps_to_edge != 0 ? edge : 0;
}

bool ps_affine_quantize(ps_weight_format format, const float *floats, size_t count,
                        const ps_weight_rows *rows)
{
    const float max_code = (float)((1 << format.bits) - 1);
    for (size_t group = 0; group < count / format.group_size; group++) {
        const float *values = floats + group * format.group_size;
        float min = values[0], max = values[0], scale, bias;
        bool finite = true;
        for (int32_t i = 0; i < format.group_size; i++) {
            min = PS_MIN(min, values[i]);
            max = PS_MAX(max, values[i]);
            finite &= isfinite(values[i]) != 0;
        }
        if (!finite || !isfinite(max - min))
            return false;
        choose_grid(min, max, max_code, &scale, &bias);
        uint8_t codes[MAX_GROUP_SIZE];
        for (int32_t i = 0; i < format.group_size; i++) {
            const float code = PS_MAX((values[i] - bias) / scale, 0);
            codes[i] = (uint8_t)(PS_MIN(code, max_code) + 0x1p23f - 0x1p23f); /* to nearest even */
        }
        ps_codes_pack(format.bits, codes, format.group_size,
                      (uint8_t *)rows->values + group * format.group_size * format.bits / 8);
        rows->scales[group] = scale;
        rows->biases[group] = bias;
    }
    return true;
}
