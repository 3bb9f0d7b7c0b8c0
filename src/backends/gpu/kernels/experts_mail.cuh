/* Passing values to a kernel that has already started, sooner than await_earlier_kernels could.
 *
 * The first kernel of a chain fills the mailbox with blanks before it allows the next. A blank has
 * all bits set: a NaN that no NVIDIA card's arithmetic gives. Receivers read until the blanks are
 * gone. They only ever wait for earlier kernels, whose blocks have all started, so nothing can
 * deadlock. Without dependent launch the values are there at once. */
#ifndef PS_BACKENDS_GPU_EXPERTS_MAIL_CUH
#define PS_BACKENDS_GPU_EXPERTS_MAIL_CUH

#include "backends/gpu/kernels/portable.cuh"

constexpr uint32_t BLANK = ~0u;

#if HAS_DEPENDENT_LAUNCH

/* Reads past the multiprocessor's own cache. */
DEVICE_FN uint4 peek(const uint4 *global)
{
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(global)
                 : "memory");
    return v;
}

DEVICE_FN float peek(const float *global)
{
    float value;
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(global) : "memory");
    return value;
}

template <class T>
DEVICE_FN void post(T *global, T value)
{
    __stcg(global, value);
}

DEVICE_FN bool is_blank(float value)
{
    return __float_as_uint(value) == BLANK;
}

DEVICE_FN bool lacks_halves(uint4 v)
{
    const uint32_t largest = __vmaxu2(__vmaxu2(v.x, v.y), __vmaxu2(v.z, v.w));
    return largest >> 16 == 0xffff || (largest & 0xffff) == 0xffff;
}

#else

template <class T>
DEVICE_FN T peek(const T *global)
{
    return *global;
}

template <class T>
DEVICE_FN void post(T *global, T value)
{
    *global = value;
}

DEVICE_FN bool is_blank(float)
{
    return false;
}

DEVICE_FN bool lacks_halves(uint4)
{
    return false;
}

#endif

/* Takes every `step`th piece of 16 bytes, from `first` up to `end`. */
DEVICE_FN void fill_with_blanks(void *global, int first, int end, int step)
{
#pragma unroll 1
    for (int piece = first; piece < end; piece += step)
        post(static_cast<uint4 *>(global) + piece, make_uint4(BLANK, BLANK, BLANK, BLANK));
}

/* A thread's pieces, chosen likewise, of a row of float16 on their way to shared memory. */
struct Delivery {
    uint4 *to;
    const uint4 *from;
    int first, end, step;

    /* For values that have most likely been posted. */
    DEVICE_FN void start() const
    {
#pragma unroll 1
        for (int piece = first; piece < end; piece += step)
            copy_async(to + piece, from + piece);
        end_copy_batch();
    }

    DEVICE_FN void finish() const
    {
        await_copies<0>();
#pragma unroll 1
        for (int piece = first; piece < end; piece += step)
            while (lacks_halves(to[piece]))
                to[piece] = peek(from + piece);
    }

    /* For values that may be long in coming. Watching them all would slow their makers' reads. */
    DEVICE_FN void await()
    {
        if (first >= end)
            return;
        const int second = first + step < end ? first + step : first;
        uint4 of_first, of_second;
        do {
            of_first = peek(from + first);
            of_second = peek(from + second);
        } while ((int)lacks_halves(of_first) | (int)lacks_halves(of_second));
        to[first] = of_first;
        to[second] = of_second;
        first += 2 * step;
        if (first < end) {
            start();
            finish();
        }
    }
};

DEVICE_FN float receive(const float *global)
{
    float value;
    do
        value = peek(global);
    while (is_blank(value));
    return value;
}

#endif
