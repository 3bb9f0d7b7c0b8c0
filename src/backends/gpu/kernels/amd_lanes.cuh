/* Which lane of an AMD wave plays which thread.
 *
 * NVIDIA's fragments have the quarters of a row in neighbouring lanes, and AMD's instructions have
 * them a quarter of a wave apart. So instead of moving values between lanes, a wave's threads are
 * numbered to suit the instruction: threadIdx.x is thread_in_lane of the hardware's own number.
 * From the lowest bit of a lane's number to the highest:
 *   MFMA, 64 lanes   the team, the group's three bits, the quarter's two
 *   WMMA, 32 lanes   the group's high bit, its two low bits, the quarter's two
 * A block must therefore be whole waves. */
#ifndef PS_BACKENDS_GPU_AMD_LANES_CUH
#define PS_BACKENDS_GPU_AMD_LANES_CUH

enum class MatrixUnit {
    OTHER, /* none of AMD's: lanes keep their numbers */
    RDNA3,
    CDNA3,
    CDNA4,
};

/* Both only reorder bits, so they also translate the distance of an exclusive or. */
constexpr unsigned lane_of_thread(MatrixUnit unit, unsigned thread)
{
    const unsigned half = unit == MatrixUnit::RDNA3 ? 16 : 32;
    if (unit == MatrixUnit::OTHER)
        return thread;
    return (thread & -2 * half) | thread % 4 * (half / 2) | thread % half / 4 * 2 |
           thread / half % 2;
}

constexpr unsigned thread_in_lane(MatrixUnit unit, unsigned lane)
{
    const unsigned half = unit == MatrixUnit::RDNA3 ? 16 : 32;
    if (unit == MatrixUnit::OTHER)
        return lane;
    return (lane & -2 * half) | lane % 2 * half | lane % (half / 2) / 2 * 4 | lane / (half / 2) % 4;
}

#endif
