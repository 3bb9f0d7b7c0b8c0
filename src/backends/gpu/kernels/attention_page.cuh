/* One key-value head's part of a page, in each of the cache's types. SIZE is the padded head size.
 *
 * Keys and values lie in the order in which a team loads them as B fragments. A fragment is eight
 * float16 values for each lane: of keys, 8 positions by a group of 32 elements, and of values, 8
 * elements by 32 positions. Either way a group has four fragments. */
#ifndef PS_BACKENDS_GPU_ATTENTION_PAGE_CUH
#define PS_BACKENDS_GPU_ATTENTION_PAGE_CUH

#include "backends/gpu/kernels/turn.cuh"

static_assert(PS_CACHE_GROUP == TEAM, "a team writes a group, with an element in each lane");

constexpr int PIECE = 8; /* float16 values in the 16 bytes of one access */

/* An order says where an element lies among the fragments and where a group's scale lies, and
 * gives a lane the scales of its part of a fragment.
 *
 * It also places the 16-byte pieces of float16 fragments so that warpgroup products can read them
 * as they are: in blocks of 8 lines of 64 bytes, with a line's pieces exchanged as
 * `piece ^ line / 2`. A line of keys is a group of one position, and one of values is an element.
 * Both have their positions in the order of fragment_slot. */
struct KeyOrder {
    template <int SIZE>
    static DEVICE_FN int piece(int fragment, int lane)
    {
        const int block = lane / 8 * (SIZE / 32) + fragment / 4;
        return block * TEAM + fragment % 4 * 8 + (lane % 8 ^ fragment % 4);
    }

    static DEVICE_FN int index(int token, int element)
    {
        return (element / 32 * PAGE + token) * 32 + element % 32;
    }

    static DEVICE_FN int scale_index(int token, int group)
    {
        return group * PAGE + token % 8 * 4 + token / 8;
    }

    using Scales = uint2; /* of a group's four fragments */

    static DEVICE_FN const Scales &find_scales(const uint16_t *scales, unsigned fragment)
    {
        return (reinterpret_cast<const Scales *>(scales) + team_lane() / 4)[fragment / 4 * 8];
    }

    static DEVICE_FN uint4 spread(Scales four, unsigned fragment)
    {
        const uint32_t two = fragment % 4 < 2 ? four.x : four.y;
        const uint32_t pair = (fragment % 2 ? two >> 16 : two & 0xffff) * 0x10001;
        return make_uint4(pair, pair, pair, pair);
    }
};

struct ValueOrder {
    template <int SIZE>
    static DEVICE_FN int piece(int fragment, int lane)
    {
        return fragment * TEAM + (lane ^ lane / 8);
    }

    static DEVICE_FN int index(int token, int element)
    {
        return element * PAGE + fragment_slot(token);
    }

    static DEVICE_FN int scale_index(int token, int group)
    {
        return group * PAGE + fragment_slot(token);
    }

    using Scales = uint4;

    static DEVICE_FN const Scales &find_scales(const uint16_t *scales, unsigned fragment)
    {
        return (reinterpret_cast<const Scales *>(scales) + team_lane() % 4)[fragment / 4 * 4];
    }

    static DEVICE_FN uint4 spread(Scales scales, unsigned)
    {
        return scales;
    }
};

/* This lane's part of a float16 fragment. */
template <int SIZE, class Order, class Piece>
DEVICE_FN Piece &piece_of(Piece *side, unsigned fragment)
{
    const int in_group = Order::template piece<SIZE>(fragment % 4, team_lane());
    return (side + in_group)[fragment / 4 * Order::template piece<SIZE>(4, 0)];
}

/* The keys or the values. A team writes one position's head, of which a lane has every 32nd
 * element. */
template <int SIZE, ps_cache_type TYPE, class Order>
struct PageSide {
    static constexpr int HALVES = PAGE * SIZE;

    static DEVICE_FN int place(int token, int element)
    {
        const unsigned index = Order::index(token, element);
        return Order::template piece<SIZE>(index / (8 * TEAM), index / 8 % TEAM) * 8 + index % 8;
    }

    /* `write` in two steps, of which the first needs no values. */
    static DEVICE_FN uint32_t spot(int token)
    {
        return place(token, team_lane());
    }

    static DEVICE_FN void write_at(uint16_t *side, uint32_t spot, const float (&head)[SIZE / TEAM])
    {
#pragma unroll
        for (int i = 0; i < SIZE / TEAM; i++)
            (side + spot)[place(0, i * TEAM)] = to_finite_half(head[i]);
    }

    static DEVICE_FN void write(uint16_t *side, int token, const float (&head)[SIZE / TEAM])
    {
        write_at(side, spot(token), head);
    }

    static DEVICE_FN uint4 read(const uint16_t *side, int fragment)
    {
        return piece_of<SIZE, Order>(reinterpret_cast<const uint4 *>(side), fragment);
    }

    /* `read` in two steps, for loading ahead. One Stored holds so many fragments. */
    using Stored = uint4;
    static constexpr int STORED_FRAGMENTS = 1;

    /* A lane's way to one fragment of any page, and to those that lie `step` further on. For keys
     * that must be whole groups. */
    struct Reader {
        const char *own;

        DEVICE_FN void aim(const uint16_t *side, unsigned fragment)
        {
            own = settled_address(
                &piece_of<SIZE, Order>(reinterpret_cast<const uint4 *>(side), fragment));
        }

        DEVICE_FN Stored load(size_t page_bytes, int step, int /* n_wanted */) const
        {
            return load_once(reinterpret_cast<const uint4 *>(own + page_bytes) +
                             Order::template piece<SIZE>(step, 0));
        }
    };

    static DEVICE_FN uint4 unpack(Stored stored, unsigned)
    {
        return stored;
    }
};

/* Bytes that are each a code plus 128, and then the scales. A lane's 16 bytes are its parts of two
 * fragments, which become float16 in its registers. */
template <int SIZE, class Order>
struct PageSide<SIZE, PS_CACHE_Q8, Order> {
    static constexpr int CODE_HALVES = PAGE * SIZE / 2;
    static constexpr int HALVES = CODE_HALVES + PAGE * SIZE / PS_CACHE_GROUP;
    /* As in to_finite_half. Any byte times any scale is then a finite float16, even in a masked
     * position that another block has half written. */
    static constexpr float LIMIT = PS_CACHE_MAX_CODE * 508;

    static DEVICE_FN void write(uint16_t *side, int token, const float (&head)[SIZE / TEAM])
    {
#pragma unroll
        for (int group = 0; group < SIZE / TEAM; group++) {
            const float value = fminf(fmaxf(head[group], -LIMIT), LIMIT);
            const float largest = reduce_lanes(fabsf(value), TEAM, Max());
            const uint16_t scale = (uint16_t)round_pair(largest * (1.f / PS_CACHE_MAX_CODE), 0);
            const float factor = scale ? PS_CACHE_MAX_CODE / largest : 0;
            const int index = Order::index(token, group * TEAM + team_lane());
            const int fragment = index / (8 * TEAM), lane = index / 8 % TEAM;
            const int byte = (fragment / 2 * TEAM + lane) * 16 + fragment % 2 * 8 + index % 8;
            reinterpret_cast<uint8_t *>(side)[byte] = (uint8_t)(rintf(value * factor) + 128);
            if (team_lane() == 0)
                side[CODE_HALVES + Order::scale_index(token, group)] = scale;
        }
    }

    static DEVICE_FN uint32_t spot(int token)
    {
        return token;
    }

    static DEVICE_FN void write_at(uint16_t *side, uint32_t spot, const float (&head)[SIZE / TEAM])
    {
        write(side, spot, head);
    }

    static DEVICE_FN uint32_t widen(uint32_t bytes, int half, uint32_t scales)
    {
        constexpr uint32_t TIMES_1_MINUS_1152 = 0xe4803c00;
        return multiply_pairs(scale_pair(bytes_plus_1024(bytes, half), TIMES_1_MINUS_1152), scales);
    }

    struct Stored {
        uint4 both;
        typename Order::Scales scales;
    };
    static constexpr int STORED_FRAGMENTS = 2;

    static DEVICE_FN const uint4 &find_codes(const uint16_t *side, unsigned fragment)
    {
        return (reinterpret_cast<const uint4 *>(side) + team_lane())[fragment / 2 * TEAM];
    }

    struct Reader {
        const char *codes, *scales;

        DEVICE_FN void aim(const uint16_t *side, unsigned fragment)
        {
            codes = settled_address(reinterpret_cast<const uint2 *>(&find_codes(side, fragment)) +
                                    fragment % 2);
            scales = settled_address(&Order::find_scales(side + CODE_HALVES, fragment));
        }

        DEVICE_FN Stored load(size_t page_bytes, int step, int n_wanted) const
        {
            const char *own = codes + page_bytes + step / 2 * TEAM * sizeof(uint4);
            const char *of_group = scales + page_bytes + step / 4 * PAGE * sizeof(uint16_t);
            Stored stored;
            if (n_wanted == 1) { /* twice the same takes the registers of one */
                const uint2 one = load_once(reinterpret_cast<const uint2 *>(own));
                stored.both = make_uint4(one.x, one.y, one.x, one.y);
            } else {
                stored.both = load_once(reinterpret_cast<const uint4 *>(own));
            }
            stored.scales = load_once(reinterpret_cast<const typename Order::Scales *>(of_group));
            return stored;
        }
    };

    static DEVICE_FN uint4 unpack(Stored stored, unsigned fragment)
    {
        const uint4 both = stored.both, scales = Order::spread(stored.scales, fragment);
        const uint32_t first = fragment % 2 ? both.z : both.x,
                       last = fragment % 2 ? both.w : both.y;
        return make_uint4(widen(first, 0, scales.x), widen(first, 1, scales.y),
                          widen(last, 0, scales.z), widen(last, 1, scales.w));
    }

    /* `fragment` counts from the first of a group. */
    static DEVICE_FN uint4 read(const uint16_t *side, int fragment, int group = 0)
    {
        return unpack({find_codes(side + group * (PAGE * PS_CACHE_GROUP / 2), fragment),
                       Order::find_scales(side + CODE_HALVES + group * PAGE, fragment)},
                      fragment);
    }
};

template <int PADDED_SIZE, ps_cache_type KEY_TYPE, ps_cache_type VALUE_TYPE>
struct HeadPage {
    using Keys = PageSide<PADDED_SIZE, KEY_TYPE, KeyOrder>;
    using Values = PageSide<PADDED_SIZE, VALUE_TYPE, ValueOrder>;
    static constexpr int SIZE = PADDED_SIZE;
    static constexpr int HALVES = Keys::HALVES + Values::HALVES, BYTES = HALVES * sizeof(uint16_t);
    static constexpr bool HAS_CODES = KEY_TYPE == PS_CACHE_Q8 || VALUE_TYPE == PS_CACHE_Q8;

    static DEVICE_FN uint16_t *find(const ps_gpu_attention_args &args, int slot, int page_index,
                                    int kv_head)
    {
        return args.cache + (page_at(args, slot, page_index) * args.n_kv_heads + kv_head) * HALVES;
    }
};

template <int SIZE, ps_cache_type KEY_TYPE, class Use>
void with_value_type(const ps_gpu_attention_args &args, Use use)
{
    if (args.value_type == PS_CACHE_Q8)
        use(HeadPage<SIZE, KEY_TYPE, PS_CACHE_Q8>());
    else
        use(HeadPage<SIZE, KEY_TYPE, PS_CACHE_F16>());
}

template <int SIZE, class Use>
void with_cache_types(const ps_gpu_attention_args &args, Use use)
{
    if (args.key_type == PS_CACHE_Q8)
        with_value_type<SIZE, PS_CACHE_Q8>(args, use);
    else
        with_value_type<SIZE, PS_CACHE_F16>(args, use);
}

/* Calls `use` with the op's HeadPage, to pick a kernel by its type. */
template <class Use>
void with_head_page(const ps_gpu_attention_args &args, Use use)
{
    const int size = ps_gpu_padded_head_size(args.head_size);
    if (size == 64)
        with_cache_types<64>(args, use);
    else if (size == 128)
        with_cache_types<128>(args, use);
    else
        with_cache_types<256>(args, use);
}

#endif
