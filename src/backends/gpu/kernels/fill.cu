/* Noise in a cache, for benchmarks. */
#include "backends/gpu/kernels.h"
#include "backends/gpu/kernels/portable.cuh"
#include "backends/sampling.h"

namespace
{

constexpr int THREADS = 256;

struct FillArgs {
    uint32_t *words;
    size_t n_pages;
    int page_words, n_scales;
    uint32_t kept_bits;
};

KERNEL(THREADS, 1) void fill_pages(FillArgs args)
{
    await_earlier_kernels();
    for (size_t page = blockIdx.x; page < args.n_pages; page += gridDim.x) {
        for (int i = threadIdx.x; i < args.page_words; i += THREADS) {
            const size_t index = page * args.page_words + i;
            args.words[index] = i < args.page_words - args.n_scales
                                    ? (uint32_t)ps_sample_mix(index + 1) & args.kept_bits
                                    : __float_as_uint(0.02f);
        }
    }
}

} // namespace

void ps_gpu_fill_pages(ps_gpu_device *device, void *pages, size_t n_pages, int32_t page_words,
                       int32_t n_scales, bool has_codes)
{
    constexpr uint32_t BELOW_ONE_HALF = 0xb7ffb7ff, BELOW_ONE_128TH = 0x9fff9fff;
    launch(device, fill_pages, dim3(8 * device->n_multiprocessors), THREADS, 0,
           FillArgs{static_cast<uint32_t *>(pages), n_pages, page_words, n_scales,
                    has_codes ? BELOW_ONE_128TH : BELOW_ONE_HALF});
}
