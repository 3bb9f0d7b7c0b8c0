/* Writes a prompt's queries, keys and values at the speed of memory: a thread has many loads in
 * flight, and every access fills whole sectors. It takes float16 caches, and heads and ropes whose
 * sizes are multiples of 4. */
#include "backends/gpu/kernels/attention_page.cuh"

namespace
{

constexpr int TEAMS = 4, THREADS = TEAMS * TEAM;
/* The teams that share a row, and the heads that a lane loads at once: the best on an H200. */
constexpr int ROW_TEAMS = 2, BLOCK_ROWS = TEAMS / ROW_TEAMS, AHEAD = 4;

struct Quad {
    float at[4];

    Quad() = default;

    DEVICE_FN Quad(float4 four) : at{four.x, four.y, four.z, four.w}
    {
    }

    template <class Round>
    DEVICE_FN void store(uint16_t *to, Round round) const
    {
        *reinterpret_cast<uint2 *>(to) = uint2{round(at[0], at[1]), round(at[2], at[3])};
    }
};

DEVICE_FN const float4 *as_quad(const float *first)
{
    return reinterpret_cast<const float4 *>(first);
}

/* `head` counts through the queries, keys and values of an input row. */
DEVICE_FN const float *input_of(const ps_gpu_attention_args &args, int row, int head)
{
    return static_cast<const float *>(args.input.data) + (size_t)row * args.input.pitch +
           head * args.head_size;
}

/* A lane's place in every head of a row: two quads that turn together, or two that don't turn. */
template <int SIZE>
struct QuadPair {
    static constexpr int LANES = SIZE / 8, AT_ONCE = ROW_TEAMS * TEAM / LANES; /* heads */
    int elements[2];
    float cosine[4], sine[4];

    /* Reads only weights, so it can come before await_earlier_kernels. */
    DEVICE_FN QuadPair(const ps_gpu_attention_args &args, int position)
    {
        const int first = team_lane() % LANES * 4, n = args.n_frequencies;
        elements[0] = first < n ? first : 2 * first;
        elements[1] = first < n ? first + n : 2 * first + 4;
        const Quad frequencies = first < n ? Quad(*as_quad(args.frequencies + first)) : Quad{};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 turn = cosine_and_sine(position * frequencies.at[i]);
            cosine[i] = first < n ? turn.x * args.rope_gain : 1;
            sine[i] = first < n ? turn.y * args.rope_gain : 0;
        }
    }

    /* Zeros from `size` on. */
    DEVICE_FN void load(const float *head, int size, Quad (&quads)[2]) const
    {
#pragma unroll
        for (int i = 0; i < 2; i++)
            quads[i] = elements[i] < size ? Quad(load_once(as_quad(head + elements[i]))) : Quad{};
    }

    DEVICE_FN void normalise(Quad (&quads)[2], const Quad (&weights)[2], int size,
                             float epsilon) const
    {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            squares = fmaf(quads[i / 4].at[i % 4], quads[i / 4].at[i % 4], squares);
        const float gain = rsqrtf(fmaf(reduce_lanes(squares, LANES, Sum()), 1.f / size, epsilon));
#pragma unroll
        for (int i = 0; i < 8; i++)
            quads[i / 4].at[i % 4] *= gain * weights[i / 4].at[i % 4];
    }

    DEVICE_FN void turn(Quad (&quads)[2]) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float low = quads[0].at[i], high = quads[1].at[i];
            quads[0].at[i] = fmaf(low, cosine[i], high * -sine[i]);
            quads[1].at[i] = fmaf(high, cosine[i], low * sine[i]);
        }
    }

    /* Norms and turns heads that lie side by side, and calls store(head, element, quad). */
    template <class Store>
    DEVICE_FN void prepare(const float *heads, int n_heads, int size, const ps_gpu_norm &norm,
                           Store store) const
    {
        const int own_head = threadIdx.x / LANES % AT_ONCE;
        const bool is_normed = norm.kind != PS_NORM_NONE;
        Quad weights[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
            weights[i] = is_normed && elements[i] < size ? Quad(*as_quad(norm.weight + elements[i]))
                                                         : Quad{};
#pragma unroll 1
        for (int first = 0; first < n_heads; first += AHEAD * AT_ONCE) {
            Quad quads[AHEAD][2];
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                const int head = first + i * AT_ONCE + own_head;
                load(heads + head * size, head < n_heads ? size : 0, quads[i]);
            }
            if (is_normed) {
#pragma unroll
                for (int i = 0; i < AHEAD; i++)
                    normalise(quads[i], weights, size, norm.epsilon);
            }
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                const int head = first + i * AT_ONCE + own_head;
                turn(quads[i]);
                if (head < n_heads) {
                    store(head, elements[0], quads[i][0]);
                    store(head, elements[1], quads[i][1]);
                }
            }
        }
    }
};

template <class Page>
DEVICE_FN void write_queries_and_keys(const ps_gpu_attention_args &args, int row)
{
    const int position = args.rows[row].position;
    uint16_t *queries = args.queries + (size_t)row * args.n_heads * Page::SIZE;
    uint16_t *pages = Page::find(args, args.rows[row].slot, position / PAGE, 0);
    const QuadPair<Page::SIZE> pair(args, position);
    await_earlier_kernels();
    pair.prepare(input_of(args, row, 0), args.n_heads, args.head_size, args.query_norm,
                 [&](int head, int element, const Quad &quad) {
                     quad.store(queries + head * Page::SIZE + element, to_half_pair);
                 });
    pair.prepare(input_of(args, row, args.n_heads), args.n_kv_heads, args.head_size, args.key_norm,
                 [&](int head, int element, const Quad &quad) {
                     const int place = Page::Keys::place(position % PAGE, element);
                     quad.store(pages + head * Page::HALVES + place, [](float first, float second) {
                         return to_finite_half(first) | (uint32_t)to_finite_half(second) << 16;
                     });
                 });
}

/* A page has each element's positions together, so a lane takes a row, and a team some elements. */
template <class Page>
DEVICE_FN void write_values(const ps_gpu_attention_args &args, int row, int kv_head)
{
    constexpr int OWN = Page::SIZE / TEAMS;
    const int position = args.rows[row].position, first_element = team_index() * OWN;
    uint16_t *values = Page::find(args, args.rows[row].slot, position / PAGE, kv_head) +
                       Page::Keys::HALVES + first_element * PAGE;
    const float *input = input_of(args, row, args.n_heads + args.n_kv_heads + kv_head);
    await_earlier_kernels();
    Quad quads[OWN / 4];
#pragma unroll
    for (int i = 0; i < OWN / 4; i++) {
        const int element = first_element + i * 4;
        quads[i] = element < args.head_size ? Quad(*as_quad(input + element)) : Quad{};
    }
#pragma unroll
    for (int i = 0; i < OWN; i++)
        values[Page::Values::place(position % PAGE, i)] = to_finite_half(quads[i / 4].at[i % 4]);
}

/* The first blocks take the queries and keys of a few rows, and the others the values of one head
 * in 32 rows. The last rows, which are likeliest to be in L2 still, come first. */
template <class Page>
KERNEL(THREADS, Page::SIZE > 128 ? 4 : 5)
void write_prompt_heads(ps_gpu_attention_args args)
{
    allow_next_kernel();
    const int index = gridDim.x - 1 - blockIdx.x;
    const int n_value_blocks = PS_CEIL_DIV(args.n_rows, TEAM) * args.n_kv_heads;
    if (index < n_value_blocks) {
        const int row = index / args.n_kv_heads * TEAM + team_lane();
        if (row < args.n_rows)
            write_values<Page>(args, row, index % args.n_kv_heads);
    } else {
        const int row = (index - n_value_blocks) * BLOCK_ROWS + team_index() / ROW_TEAMS;
        if (row < args.n_rows)
            write_queries_and_keys<Page>(args, row);
    }
}

} // namespace

void ps_gpu_turn_prompt_heads(ps_gpu_device *device, const ps_gpu_attention_args *args)
{
    const dim3 grid(PS_CEIL_DIV(args->n_rows, TEAM) * args->n_kv_heads +
                    PS_CEIL_DIV(args->n_rows, BLOCK_ROWS));
    const bool has_whole_quads = args->head_size % 4 == 0 && args->n_frequencies % 4 == 0;
    with_head_page(*args, [&](auto page) {
        using Page = decltype(page);
        if constexpr (!Page::HAS_CODES)
            if (has_whole_quads)
                return launch(device, write_prompt_heads<Page>, grid, THREADS, 0, *args);
        ps_gpu_turn_heads(device, args);
    });
}
