/* Hopper's asynchronous products (wgmma). Four teams each multiply their own A, from registers,
 * by one B in shared memory. Fragments and results are those of multiply_tile. */
#ifndef PS_BACKENDS_GPU_WARPGROUP_CUH
#define PS_BACKENDS_GPU_WARPGROUP_CUH

#include "backends/gpu/kernels/bulk.cuh"

constexpr int WARPGROUP_TEAMS = 4;

/* B is rows of 64 float16 from a multiple of B_ALIGNMENT on, with the 16-byte pieces of a row
 * exchanged as `piece ^ row % 8`. */
constexpr int B_ROW_BYTES = 64 * sizeof(uint16_t), B_ALIGNMENT = 8 * B_ROW_BYTES;

#if HAS_WARPGROUP_PRODUCTS

/* `step` picks 16 of a row's 64. */
DEVICE_FN uint64_t describe_rows(const char *rows, int step)
{
    constexpr uint64_t SWIZZLE_128_BYTES = 1ull << 62,
                       OCTET_STRIDE = uint64_t{B_ALIGNMENT / 16} << 32;
    constexpr uint64_t UNUSED_STRIDE = 1 << 16;
    const uint32_t start = (shared_address(rows) & 0x3ffff) / 16 + 2 * step;
    return SWIZZLE_128_BYTES | OCTET_STRIDE | UNUSED_STRIDE | start;
}

#define OCTET(o) "+f"(c[o][0]), "+f"(c[o][1]), "+f"(c[o][2]), "+f"(c[o][3])
#define FOUR_OCTETS(o) OCTET(o), OCTET((o) + 1), OCTET((o) + 2), OCTET((o) + 3)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_48 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_64 FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(n, sums, operands)                                                                   \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" sums "}, " operands ", 1, 1, 1, 0;"

DEVICE_FN void start_product(float (&c)[4][4], const uint32_t (&a)[4], uint64_t b)
{
    asm volatile(WGMMA(32, FIRST_16, "{%16,%17,%18,%19}, %20") : FOUR_OCTETS(0) : OPERANDS);
}

DEVICE_FN void start_product(float (&c)[8][4], const uint32_t (&a)[4], uint64_t b)
{
    asm volatile(WGMMA(64, FIRST_32, "{%32,%33,%34,%35}, %36")
                 : FOUR_OCTETS(0), FOUR_OCTETS(4)
                 : OPERANDS);
}

DEVICE_FN void start_product(float (&c)[12][4], const uint32_t (&a)[4], uint64_t b)
{
    asm volatile(WGMMA(96, FIRST_48, "{%48,%49,%50,%51}, %52")
                 : FOUR_OCTETS(0), FOUR_OCTETS(4), FOUR_OCTETS(8)
                 : OPERANDS);
}

DEVICE_FN void start_product(float (&c)[16][4], const uint32_t (&a)[4], uint64_t b)
{
    asm volatile(WGMMA(128, FIRST_64, "{%64,%65,%66,%67}, %68")
                 : FOUR_OCTETS(0), FOUR_OCTETS(4), FOUR_OCTETS(8), FOUR_OCTETS(12)
                 : OPERANDS);
}

/* With the warpgroup's 64 rows of A in shared memory too. Unless it `adds`, C's values are lost. */
#define WGMMA_OF_SHARED(n, sums, operands, adds)                                                   \
    "{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n             \
    "k16.f32.f16.f16 {" sums "}, " operands ", p, 1, 1, 0, 0; }"

DEVICE_FN void start_product(float (&c)[8][4], uint64_t a, uint64_t b, bool adds)
{
    asm volatile(WGMMA_OF_SHARED(64, FIRST_32, "%32, %33", "%34")
                 : FOUR_OCTETS(0), FOUR_OCTETS(4)
                 : "l"(a), "l"(b), "r"((int)adds));
}

DEVICE_FN void start_product(float (&c)[16][4], uint64_t a, uint64_t b, bool adds)
{
    asm volatile(WGMMA_OF_SHARED(128, FIRST_64, "%64, %65", "%66")
                 : FOUR_OCTETS(0), FOUR_OCTETS(4), FOUR_OCTETS(8), FOUR_OCTETS(12)
                 : "l"(a), "l"(b), "r"((int)adds));
}

/* Keeps the compiler from moving their writes below this point, or their reads above it. */
DEVICE_FN void hold_registers(uint32_t &value)
{
    asm volatile("" : "+r"(value));
}

DEVICE_FN void hold_registers(float &value)
{
    asm volatile("" : "+f"(value));
}

template <class T, int N>
DEVICE_FN void hold_registers(T (&values)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        hold_registers(values[i]);
}

/* Between holding the registers that have been written, and starting products on them. */
DEVICE_FN void begin_products()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE_FN void end_products()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all but the last PENDING batches that end_products has ended. */
template <int PENDING>
DEVICE_FN void await_older_products()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int TILES, int OCTETS>
DEVICE_FN void await_products(float (&sums)[TILES][OCTETS][4])
{
    await_older_products<0>();
    hold_registers(sums);
}

#undef OCTET
#undef FOUR_OCTETS
#undef OPERANDS
#undef FIRST_16
#undef FIRST_32
#undef FIRST_48
#undef FIRST_64
#undef WGMMA
#undef WGMMA_OF_SHARED

#endif

#endif
