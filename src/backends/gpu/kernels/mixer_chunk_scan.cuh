/* A block's way through a span's chunks. It has 32 channels of one head, and two crews of four
 * teams. While one takes a chunk through S, the other convolves the next chunk's x and finishes the
 * last one's y. A ninth team brings B and C. All meet before each such turn. */
#ifndef PS_BACKENDS_GPU_MIXER_CHUNK_SCAN_CUH
#define PS_BACKENDS_GPU_MIXER_CHUNK_SCAN_CUH

#include "backends/gpu/kernels/bulk.cuh"
#include "backends/gpu/kernels/mixer_chunks.cuh"
#include "backends/gpu/kernels/mixer_products.cuh"

/* A tile is 16 channels by 8 rows, and a lane's group has two neighbouring channels of it. */
constexpr int CREW = 4 * TEAM, CHUNK_THREADS = 2 * CREW + TEAM, TILES = 4;
constexpr int STAGES = 6, LEAD = STAGES - 2; /* in turn i, chunk i + LEAD starts to come in */
constexpr int ROW_PITCH = SCAN_CHANNELS + 4; /* every other row starts in other banks */

/* A tile of convolved x, as each lane's operand. */
struct StoredOperands {
    uint4 first[TEAM], cross[TEAM];

    DEVICE_FN void put(const LeftOperand &own)
    {
        first[team_lane()] = make_uint4(own.first[0], own.first[1], own.first[2], own.first[3]);
        cross[team_lane()] = make_uint4(own.cross[0], own.cross[1], own.cross[2], own.cross[3]);
    }

    DEVICE_FN LeftOperand get() const
    {
        const uint4 a = first[team_lane()], b = cross[team_lane()];
        return {{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}};
    }
};

constexpr int HEAD_PIECES = sizeof(HeadChunk) / sizeof(float4);
constexpr int EARLY_CHUNKS = LEAD - 1;
static_assert(EARLY_CHUNKS * CHUNK_ROWS - HISTORY >= 2 * (CHUNK_ROWS - 1) + PS_MAX_TENTATIVE_ROWS,
              "later chunks need nothing from the ring");

struct Stage {
    float raw_x[HISTORY + CHUNK_ROWS][ROW_PITCH], z[CHUNK_ROWS][ROW_PITCH];
    HeadChunk of_head;
};

struct CrewMemory {
    Stage stages[STAGES];
    StoredOperands x[2][TILES];
    float4 recalled[2][CREW / TEAM][TILES][TEAM]; /* each team's part of S C */
};

/* The Source of a ChunkScan's B and C. With this one they come straight from global memory. */
struct DirectVectors {
    static constexpr size_t SHARED_BYTES = 0;
    const GroupChunk *all;
    int n_chunks;

    DEVICE_FN void begin() const
    {
    }

    DEVICE_FN void await(int) const
    {
    }

    DEVICE_FN void release(int) const
    {
    }

    DEVICE_FN const GroupChunk &of(int chunk) const
    {
        return all[min(chunk, n_chunks - 1)];
    }
};

#ifdef __CUDACC__
/* Hopper's copy engine brings them into a ring. One team makes all calls but `of`. */
struct BulkVectors : DirectVectors {
    static constexpr int DEPTH = 4;
    struct Ring {
        GroupChunk chunks[DEPTH];
        Gate filled[DEPTH];
    };
    static constexpr size_t SHARED_BYTES = sizeof(Ring);

#if HAS_WARPGROUP_PRODUCTS
    static DEVICE_FN Ring &ring()
    {
        return *reinterpret_cast<Ring *>(dynamic_shared());
    }

    DEVICE_FN void fetch(unsigned chunk) const
    {
        if (team_lane() == 0 && (int)chunk < n_chunks) {
            Gate *gate = ring().filled + chunk % DEPTH;
            arrive_expecting(gate, sizeof(GroupChunk));
            copy_bulk(ring().chunks + chunk % DEPTH, all + chunk, sizeof(GroupChunk), gate);
        }
    }

    DEVICE_FN void begin() const
    {
        if (team_lane() < DEPTH)
            make_gate(ring().filled + team_lane(), 1);
        publish_gates();
        sync_team();
        for (int chunk = 0; chunk < DEPTH - 1; chunk++)
            fetch(chunk);
    }

    DEVICE_FN void await(unsigned chunk) const
    {
        if ((int)chunk < n_chunks)
            await_gate(ring().filled + chunk % DEPTH, chunk / DEPTH % 2);
    }

    DEVICE_FN void release(int chunk) const
    {
        fetch(chunk + DEPTH);
    }

    DEVICE_FN const GroupChunk &of(unsigned chunk) const
    {
        return ring().chunks[chunk % DEPTH];
    }
#endif
};
#endif

template <class Source>
struct ChunkScan {
    const ChunkedSpan &span;
    CrewMemory &memory;
    int head, first_channel; /* within the head */
    int member, team;        /* of the crew */
    Source vectors;

    DEVICE_FN ChunkScan(const ChunkedSpan &of)
        : span(of),
          memory(*reinterpret_cast<CrewMemory *>(dynamic_shared() + Source::SHARED_BYTES)),
          head(blockIdx.x / of.args.shape.head_blocks),
          first_channel(blockIdx.x % of.args.shape.head_blocks * SCAN_CHANNELS),
          member(threadIdx.x % CREW), team(member / TEAM)
    {
        const ps_mixer_op &op = of.args.shape.op;
        vectors.all = of.of_group(0, head / (op.n_heads / op.n_groups));
        vectors.n_chunks = of.n_chunks;
    }

    /* The first of a lane's channels in the block, and of its rows in the chunk. */
    static DEVICE_FN int channel_in(int tile)
    {
        return tile / 2 * 16 + team_lane() / 4 * 2;
    }

    static DEVICE_FN int row_in(int tile)
    {
        return tile % 2 * 8 + team_lane() % 4 * 2;
    }

    DEVICE_FN Stage *after(Stage *stage) const
    {
        return stage == memory.stages + STAGES - 1 ? memory.stages : stage + 1;
    }

    /* ---- The crew of x and y ---- */

    /* A thread copies 16 bytes of a row of x and z. Padding repeats the head's last. */
    DEVICE_FN int copied_column() const
    {
        const int head_size = span.args.shape.op.head_size;
        return head * head_size + min(first_channel + member % 8 * 4, head_size - 4);
    }

    /* One of the chunks whose x may come from the ring. */
    DEVICE_FN void fetch_early(int chunk) const
    {
        Stage &stage = memory.stages[chunk];
        const int first = span.position_of(chunk), row = member / 8, piece = member % 8 * 4;
        if (first + row >= span.first_position && first + row < span.end)
            copy_async(stage.z[row] + piece,
                       span.row_of(span.args.input, first + row) + copied_column());
#pragma unroll 1
        for (int i = row; i < HISTORY + CHUNK_ROWS; i += CHUNK_ROWS)
            if (span.reads(first - HISTORY + i))
                copy_async(stage.raw_x[i] + piece,
                           span.raw_row(first - HISTORY + i) + copied_column());
            else
                *reinterpret_cast<float4 *>(stage.raw_x[i] + piece) = make_float4(0, 0, 0, 0);
        if (member < HEAD_PIECES && chunk < span.n_chunks)
            copy_async(reinterpret_cast<float4 *>(&stage.of_head) + member,
                       reinterpret_cast<float4 *>(span.of_head(chunk, head)) + member);
        end_copy_batch();
    }

    /* A thread's piece of a row or a HeadChunk, for chunk after chunk from EARLY_CHUNKS on. Past
     * the span's end it repeats the last, which counts for nothing and saves a branch. */
    struct Copy {
        const float *first;
        unsigned index, step, last, pitch;
        int place; /* in a stage, in floats */

        DEVICE_FN const float *next()
        {
            index += step;
            return first + (size_t)min(index - step, last) * pitch;
        }
    };

    DEVICE_FN Copy copy_of_x(int row) const
    {
        const int position = span.position_of(EARLY_CHUNKS) - HISTORY + row;
        return {span.raw_row(span.first_position) + copied_column(),
                unsigned(position - span.first_position),
                CHUNK_ROWS,
                unsigned(span.n_rows - 1),
                unsigned(span.args.input.pitch),
                row * ROW_PITCH + member % 8 * 4};
    }

    /* Of the HeadChunk or of the rows before x's. */
    DEVICE_FN Copy copy_of_rest() const
    {
        if (member >= HEAD_PIECES)
            return copy_of_x((member - HEAD_PIECES) / 8);
        return {reinterpret_cast<float *>(span.of_head(0, head)) + member * 4,
                EARLY_CHUNKS,
                1,
                unsigned(span.n_chunks - 1),
                HEAD_PIECES * 4,
                int(offsetof(Stage, of_head) / sizeof(float)) + member * 4};
    }

    DEVICE_FN void fetch_next(Stage &stage, Copy &of_x, Copy &of_rest) const
    {
        constexpr int TO_Z = offsetof(Stage, z) / sizeof(float) - HISTORY * ROW_PITCH;
        float *to = reinterpret_cast<float *>(&stage);
        const float *x = of_x.next(), *rest = of_rest.next();
        copy_async(to + of_x.place, x);
        copy_async(to + of_x.place + TO_Z, x - span.args.shape.inner_width);
        if (member < HEAD_PIECES + HISTORY * 8)
            copy_async(to + of_rest.place, rest);
        end_copy_batch();
    }

    DEVICE_FN float4 convolve(const Stage &stage, ConvolvedColumn even, ConvolvedColumn odd) const
    {
        even.kind = odd.kind = ConvolvedColumn::CONVOLVED; /* padding's results are never used */
        float2 x[HISTORY + 2];
#pragma unroll
        for (int i = 0; i < HISTORY + 2; i++) {
            const float2 raw = pair_at(stage.raw_x[row_in(team) + i] + channel_in(team));
            x[i] = make_float2(even.convolve(raw.x), odd.convolve(raw.y));
        }
        return make_float4(x[HISTORY].x, x[HISTORY].y, x[HISTORY + 1].x, x[HISTORY + 1].y);
    }

    /* What a chunk's own rows add to y. */
    DEVICE_FN float4 sum_within(const Stage &stage, int chunk) const
    {
        const float4 within =
            reinterpret_cast<const float4 *>(stage.of_head.within[team % 2 * 8])[team_lane()];
        const auto *x = memory.x[chunk & 1] + team / 2 * 2;
        float4 y = {};
        multiply_floats(y, x[0].get(), RightOperand::of(within.x, within.y));
        multiply_floats(y, x[1].get(), RightOperand::of(within.z, within.w));
        return y;
    }

    /* A lane's two channels of one row, and then of the next. */
    DEVICE_FN float4 finish(const Stage &stage, int chunk, float4 y, bool gates) const
    {
        const auto &parts = memory.recalled[chunk & 1];
        float4 recalled = parts[0][team][team_lane()];
#pragma unroll
        for (int part = 1; part < CREW / TEAM; part++)
            recalled = add_times(recalled, 1, parts[part][team][team_lane()]);
        const float2 fades = pair_at(stage.of_head.from_state + row_in(team));
        y = make_float4(fmaf(fades.x, recalled.x, y.x), fmaf(fades.x, recalled.z, y.z),
                        fmaf(fades.y, recalled.y, y.y), fmaf(fades.y, recalled.w, y.w));
        const float *z = stage.z[row_in(team)] + channel_in(team);
        const float4 own = join(z, z + ROW_PITCH);
        return gates ? make_float4(y.x * silu(own.x), y.y * silu(own.y), y.z * silu(own.z),
                                   y.w * silu(own.w))
                     : y;
    }

    /* The first and last turns also work on chunks that don't exist, and drop the results. */
    DEVICE_FN void feed_and_finish(bool gates) const
    {
        const ps_gpu_mixer_args &args = span.args;
        const int head_size = args.shape.op.head_size, channel = first_channel + channel_in(team);
        const ConvolvedColumn even = ConvolvedColumn::of_x(args, head, channel);
        const ConvolvedColumn odd = ConvolvedColumn::of_x(args, head, channel + 1);

        Copy of_x = copy_of_x(HISTORY + member / 8), of_rest = copy_of_rest();
        await_earlier_kernels();
#pragma unroll 1
        for (int chunk = 0; chunk < EARLY_CHUNKS; chunk++)
            fetch_early(chunk);

        char *output = reinterpret_cast<char *>(floats_of_row(args.scanned, span.first_row) +
                                                head * head_size + channel);
        const unsigned n_outputs = channel < head_size ? span.n_rows : 0;
        const unsigned output_bytes = args.scanned.pitch * sizeof(float);
        unsigned own_row = span.position_of(-2) + row_in(team) - span.first_position;
        Stage *spent = memory.stages + STAGES - 3;
        float4 within = {};
#pragma unroll 1
        for (int turn = -1; turn <= span.n_chunks; turn++) {
            Stage *const last = after(spent), *const own = after(last), *const next = after(own);
            await_copies<LEAD - 2>();
            __syncthreads();
            fetch_next(*spent, of_x, of_rest);
            const float4 x = convolve(*next, even, odd);
            const float4 y = finish(*last, turn - 1, within, gates);
            within = sum_within(*own, turn);
            memory.x[(turn + 1) & 1][team].put(LeftOperand::of(x));
#pragma unroll
            for (unsigned i = 0; i < 2; i++)
                if (own_row + i < n_outputs)
                    *reinterpret_cast<float2 *>(output + (size_t)(own_row + i) * output_bytes) =
                        i ? make_float2(y.z, y.w) : make_float2(y.x, y.y);
            own_row += CHUNK_ROWS;
            spent = last;
        }
        await_copies<0>();
    }

    /* ---- The last team ---- */

    DEVICE_FN void bring_vectors() const
    {
        await_earlier_kernels();
        vectors.begin();
#pragma unroll 1
        for (int turn = -1; turn <= span.n_chunks; turn++) {
            vectors.await(turn + 1);
            __syncthreads();
            vectors.release(turn);
        }
    }

    /* ---- The crew of S ---- */

    /* A team has a quarter of the states, as left operands of 16 channels by 8 states. */
    static constexpr int OWN_OCTETS = OCTETS / 4;
    using Share = float[2][OWN_OCTETS][4];

    struct Vectors {
        float4 b[OWN_OCTETS], c[OWN_OCTETS];
    };

    /* Calls `visit` with each value and its place in a state. */
    template <class Visit>
    DEVICE_FN void for_each(Share &s, int which, Visit visit) const
    {
        const auto offset_of = MambaState<CHUNK_STATES>::offset_of; /* its parts add up */
        float *own = span.state(which) + blockIdx.x * SCAN_CHANNELS * CHUNK_STATES +
                     offset_of(channel_in(0), team * OWN_OCTETS * 8 + row_in(0));
#pragma unroll
        for (int i = 0; i < 2 * OWN_OCTETS * 4; i++) {
            const int half = i / 4 % 2, octet = i / 8;
            visit(s[half][octet][i % 4], own[offset_of(half * 16 + i % 2, octet * 8 + i / 2 % 2)]);
        }
    }

    DEVICE_FN Vectors load(const GroupChunk &from) const
    {
        Vectors own;
#pragma unroll
        for (int octet = 0; octet < OWN_OCTETS; octet++) {
            own.c[octet] = from.c[team * OWN_OCTETS + octet][team_lane()];
            own.b[octet] = from.b[team * OWN_OCTETS + octet][team_lane()];
        }
        return own;
    }

    DEVICE_FN void take_turn(Share &s, int chunk, const HeadChunk &of_head,
                             const Vectors &own) const
    {
        const float4 weights =
            reinterpret_cast<const float4 *>(of_head.into_state)[team_lane() % 4];
        const float fade = of_head.from_state[CHUNK_ROWS - 1];
        LeftOperand x[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            x[tile] = memory.x[chunk & 1][tile].get();
        float4 recalled[TILES] = {};
#pragma unroll
        for (int octet = 0; octet < OWN_OCTETS; octet++) {
            const float4 b = own.b[octet], c = own.c[octet];
            const RightOperand early_c = RightOperand::of(c.x, c.y),
                               late_c = RightOperand::of(c.z, c.w);
            const RightOperand early_b = RightOperand::of(b.x * weights.x, b.y * weights.y);
            const RightOperand late_b = RightOperand::of(b.z * weights.z, b.w * weights.w);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                float(&values)[4] = s[half][octet];
                const LeftOperand left =
                    LeftOperand::of(make_float4(values[0], values[1], values[2], values[3]));
                multiply_floats(recalled[half * 2], left, early_c);
                multiply_floats(recalled[half * 2 + 1], left, late_c);
                /* Apart from S, since the matrix units' sums are not rounded to the nearest. */
                float4 added = {};
                multiply_floats(added, x[half * 2], early_b);
                multiply_floats(added, x[half * 2 + 1], late_b);
                const float in_order[4] = {added.x, added.z, added.y, added.w};
#pragma unroll
                for (int i = 0; i < 4; i++)
                    values[i] = fmaf(fade, values[i], in_order[i]);
            }
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            memory.recalled[chunk & 1][team][tile][team_lane()] = recalled[tile];
    }

    DEVICE_FN void advance() const
    {
        Share s = {};
        if (span.start > 0)
            for_each(s, span.slot, [](float &value, float stored) { value = stored; });
        await_earlier_kernels();
        __syncthreads(); /* the other crew is a turn ahead */
        Vectors own = load(vectors.of(0));
        Stage *stage = memory.stages;
        __syncthreads();

        /* Up to the snapshot, up to the tentative rows, and to the end. */
#pragma unroll 1
        for (int leg = span.save_position ? 0 : 1, chunk = 0; leg < 3; leg++) {
            const int position = leg == 0 ? span.save_position : span.committed;
            const int end = leg < 2 ? (position - span.origin) / CHUNK_ROWS : span.n_chunks;
#pragma unroll 1
            for (; chunk < end; chunk++, stage = after(stage)) {
                take_turn(s, chunk, stage->of_head, own);
                own = load(vectors.of(chunk + 1));
                __syncthreads();
            }
            if (leg == 2)
                break;
            const int which = leg == 0 ? span.save_to : span.slot;
            for_each(s, which, [](float value, float &stored) { stored = value; });
            if (member == 0)
                *span.lag(which, blockIdx.x) = position - span.stop_before(position);
        }
    }

    /* ---- All, at the end ---- */

    /* Into a state's ring. A block copies its own x, and a share of the columns after x. */
    DEVICE_FN void keep(int which, int first, int end) const
    {
        const ps_gpu_mixer_shape &shape = span.args.shape;
        const int n_channels = min(SCAN_CHANNELS, shape.op.head_size - first_channel);
        const int n_others = shape.conv_width + shape.op.n_heads - shape.inner_width;
        const int share = PS_CEIL_DIV(n_others, (int)gridDim.x), other = blockIdx.x * share;
        const int n_columns = n_channels + max(0, min(share, n_others - other));
#pragma unroll 1
        for (int i = threadIdx.x; i < (end - first) * n_columns; i += CHUNK_THREADS) {
            const int position = first + i / n_columns, own = i % n_columns;
            const int column = own < n_channels ? head * shape.op.head_size + first_channel + own
                                                : shape.inner_width + other + own - n_channels;
            span.ring_row(which, position)[column] = span.raw_row(position)[column];
        }
    }
};

#endif
