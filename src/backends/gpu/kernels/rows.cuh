/* Rows of activations, for the kernels that aren't products. */
#ifndef PS_BACKENDS_GPU_ROWS_CUH
#define PS_BACKENDS_GPU_ROWS_CUH

#include "backends/gpu/kernels.h"
#include "backends/gpu/kernels/tiles.cuh"

DEVICE_FN float *floats_of_row(const ps_gpu_buffer &buffer, int row)
{
    return static_cast<float *>(buffer.data) + (size_t)row * buffer.pitch;
}

/* One value in a buffer of either type. */
struct Element {
    const ps_gpu_buffer &buffer;
    size_t index;

    DEVICE_FN Element(const ps_gpu_buffer &of, int row, int column, bool for_narrow)
        : buffer(of), index((size_t)row * of.pitch +
                            (of.is_half && for_narrow ? fragment_slot(column) : column))
    {
    }

    DEVICE_FN float get() const
    {
        return buffer.is_half ? from_half(static_cast<uint16_t *>(buffer.data)[index])
                              : static_cast<float *>(buffer.data)[index];
    }

    DEVICE_FN void set(float value) const
    {
        if (buffer.is_half)
            static_cast<uint16_t *>(buffer.data)[index] = to_half(value);
        else
            static_cast<float *>(buffer.data)[index] = value;
    }
};

DEVICE_FN float sigmoid_of(float logit)
{
    return __fdividef(1, 1 + fast_exp2(-LOG2_E * logit));
}

#endif
