/* The product for 17 and more generated rows on Hopper. Weights are the warpgroup products' A,
 * unpacked in registers, and up to 64 rows are their B.
 *
 * A crew is one or more warpgroups that share inputs, and each of its teams has one row of tiles.
 * The crews of a cluster's blocks share out the slices, and send each octet of rows' sums to the
 * one crew that adds them up in order. Two more teams in a block feed a ring of inputs, and a ring
 * of weights from before the earlier kernels have ended. */
#ifndef PS_BACKENDS_GPU_BATCH_CUH
#define PS_BACKENDS_GPU_BATCH_CUH

#include <type_traits>

#include "backends/gpu/kernels/product.cuh"
#include "backends/gpu/kernels/tensor_map.cuh"
#include "backends/gpu/kernels/warpgroup.cuh"

constexpr int MOST_BATCH_TEAMS = 20, FEEDING_TEAMS = 2;
/* With two stages a ring runs dry. More than four only delay the kernel before this one. */
constexpr int LEAST_STAGES = 3, MOST_STAGES = 4;
constexpr int OCTET_INPUT_BYTES = 8 * B_ROW_BYTES;
constexpr int OCTET_SUM_BYTES = TEAM * sizeof(float4);

/* A stage of either ring holds a run of column tiles for each crew. A run starts at a multiple of
 * its length, and its inputs outside the slice are zeros, which change no bit of a sum. */
template <class Tile>
constexpr int RUN_TILES = std::is_same_v<Tile, HalfTile> ? 1 : 2;

/* Places are in bytes from the first stage of inputs, and shifts are logarithms of counts. */
struct BatchLayout {
    int block_tiles, n_teams; /* tiles in whole warpgroups; the teams of all crews */
    int cluster_shift, crew_shift, slice_shift; /* a block has several crews only in a cluster */
    int slice_runs;                             /* the most of any slice */
    int n_input_stages, n_weight_stages;
    int run_bytes, run_record_bytes; /* a crew's weights, and the records of one row of tiles */
    int weights_at, records_at, nests_at;  /* of the first run */
    int sums_at, team_sum_bytes, gates_at; /* unsliced sums take the rings' place at the end */
};

struct BatchArgs {
    CUtensorMap inputs, codes, records, nests;
    ps_gpu_product_args product;
    BatchLayout layout;
};

struct RingGates {
    Gate full[MOST_STAGES], free[MOST_STAGES];
};

struct BatchGates {
    RingGates inputs, weights;
    Gate sums[MOST_BATCH_TEAMS];
};

#if HAS_WARPGROUP_PRODUCTS

DEVICE_FN void prefetch_line(const void *global)
{
    asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

template <class Tile, int OCTETS>
struct BatchBlock {
    static constexpr int RUN = RUN_TILES<Tile>;
    static constexpr int INPUT_BYTES = OCTETS * OCTET_INPUT_BYTES; /* of a column tile */
    enum { GATES_MADE = 1, RINGS_READ };                           /* barriers */
    const BatchArgs &args;
    const BatchLayout &layout;
    const ps_gpu_matrix &matrix;
    char *shared;
    BatchGates &gates;
    int team, first_tile, first_row;
    int first_crew, crew_slices; /* crews are counted through the cluster */

    DEVICE_FN explicit BatchBlock(const BatchArgs &of)
        : args(of), layout(of.layout), matrix(of.product.matrix),
          shared(dynamic_shared() + (-shared_address(dynamic_shared()) & (B_ALIGNMENT - 1))),
          gates(*reinterpret_cast<BatchGates *>(shared + layout.gates_at)),
          team(same_in_team(team_index())), first_tile(blockIdx.y * layout.block_tiles),
          first_row((blockIdx.x >> layout.cluster_shift) * OCTETS * 8),
          first_crew((blockIdx.x & ((1 << layout.cluster_shift) - 1)) << layout.crew_shift),
          crew_slices(matrix.n_slices >> (layout.cluster_shift + layout.crew_shift))
    {
    }

    DEVICE_FN bool is_in_cluster() const
    {
        return layout.cluster_shift > 0;
    }

    /* Bytes from the first record of a row of tiles, or of a run, to that column tile's. */
    DEVICE_FN int record_offset(int column) const
    {
        return (Tile::HAS_OWN_RECORD ? column : column * TILE_COLUMNS >> matrix.record_shift) *
               RECORD_BYTES;
    }
};

/* One thread of it copies. */
template <class Tile, int OCTETS>
struct FeedingTeam : BatchBlock<Tile, OCTETS> {
    using Block = BatchBlock<Tile, OCTETS>;
    using Block::args, Block::layout, Block::matrix, Block::shared, Block::gates, Block::RUN;

    struct Run {
        int place; /* among the ring's runs */
        int column, slice_begin, slice_end;
        Gate *gate;
    };

    template <class Fill>
    DEVICE_FN void feed(RingGates &ring, int n_stages, int run_bytes, Fill fill) const
    {
        RingTurn turn;
#pragma unroll 1
        for (int own = 0; own < this->crew_slices; own++) {
#pragma unroll 1
            for (int run = 0; run < layout.slice_runs; run++, turn.advance(n_stages)) {
                await_gate(&ring.free[turn.stage], turn.parity ^ 1);
                arrive_expecting(&ring.full[turn.stage], run_bytes << layout.crew_shift);
#pragma unroll 1
                for (int crew = 0; crew < 1 << layout.crew_shift; crew++) {
                    const int slice = (this->first_crew + crew) * this->crew_slices + own;
                    const int begin = matrix.column_tiles * slice >> layout.slice_shift;
                    fill(Run{(turn.stage << layout.crew_shift) + crew, (begin & -RUN) + run * RUN,
                             begin, matrix.column_tiles * (slice + 1) >> layout.slice_shift,
                             &ring.full[turn.stage]});
                }
            }
        }
    }

    DEVICE_FN void feed_inputs() const
    {
        await_earlier_kernels();
        feed(gates.inputs, layout.n_input_stages, RUN * Block::INPUT_BYTES, [&](Run run) {
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                const int column = run.column + i;
                const bool counts = column >= run.slice_begin && column < run.slice_end;
                copy_box(shared + (run.place * RUN + i) * Block::INPUT_BYTES, args.inputs,
                         column * TILE_COLUMNS * sizeof(uint16_t),
                         counts ? this->first_row : args.product.n_rows, 0, run.gate);
            }
        });
    }

    DEVICE_FN void feed_weights() const
    {
        const int first_nest = matrix.column_tiles * Tile::record_bytes(matrix);
        feed(gates.weights, layout.n_weight_stages, layout.run_bytes, [&](Run run) {
            char *to = shared + run.place * layout.run_bytes;
            const int column = min(run.column, (matrix.column_tiles - 1) & -RUN);
            const auto copy = [&](int at, const CUtensorMap &map, int byte) {
                copy_box_once(to + at, map, byte, this->first_tile, run.gate);
            };
            copy(layout.weights_at, args.codes, column * Tile::code_bytes(matrix));
            if (Tile::record_bytes(matrix))
                copy(layout.records_at, args.records, this->record_offset(column));
            if (Tile::nest_bytes(matrix))
                copy(layout.nests_at, args.nests, first_nest + column / NEST_TILES * RECORD_BYTES);
        });
    }

    DEVICE_FN void run() const
    {
        const bool of_inputs = this->team == layout.n_teams;
        prefetch_map(of_inputs ? args.inputs : args.codes);
        if (!of_inputs && Tile::record_bytes(matrix))
            prefetch_map(args.records);
        RingGates &ring = of_inputs ? gates.inputs : gates.weights;
        if (team_lane() < MOST_STAGES) {
            make_gate(&ring.full[team_lane()], 1);
            make_gate(&ring.free[team_lane()], layout.n_teams);
        }
        publish_gates();
        sync_team();
        if (this->is_in_cluster())
            pass_cluster();
        pass_some(Block::GATES_MADE, blockDim.x);
        if (is_elected())
            of_inputs ? feed_inputs() : feed_weights();
        sync_team();
        if (this->is_in_cluster())
            await_cluster();
    }
};

template <class Tile, int OCTETS>
struct MultiplyingTeam : BatchBlock<Tile, OCTETS> {
    using Block = BatchBlock<Tile, OCTETS>;
    using Block::args, Block::layout, Block::matrix, Block::shared, Block::gates, Block::RUN;
    using Block::team;
    int crew, tile;                 /* within the block */
    int sharing_shift, first_octet; /* the crews that share a tile, and this one's first to add */
    bool has_tile;

    DEVICE_FN explicit MultiplyingTeam(const Block &block)
        : Block(block), crew(team / layout.block_tiles), tile(team - crew * layout.block_tiles),
          sharing_shift(layout.cluster_shift + layout.crew_shift),
          first_octet((this->first_crew + crew - tile * OCTETS) & ((1 << sharing_shift) - 1)),
          has_tile(this->first_tile + tile < matrix.row_tiles)
    {
    }

    /* Where the team is in the two rings. */
    struct Reader {
        int codes_at, records_at, nest_at; /* the team's, in the first stage */
        uint64_t rows;                     /* likewise */
        RingTurn inputs, weights;
        int held = -1; /* the stage of inputs that products under way may still read */
    };

    DEVICE_FN Reader start_reading() const
    {
        const int run_at = crew * layout.run_bytes;
        return {settled(run_at + layout.weights_at + tile * RUN * Tile::code_bytes(matrix)),
                settled(run_at + layout.records_at + tile * layout.run_record_bytes),
                settled(run_at + layout.nests_at + tile * RECORD_BYTES),
                describe_rows(shared + crew * RUN * Block::INPUT_BYTES, 0)};
    }

    DEVICE_FN void multiply_run(Reader &at, float (&sums)[OCTETS][4]) const
    {
        await_gate(&gates.weights.full[at.weights.stage], at.weights.parity);
        const char *stage = shared + at.weights.stage * (layout.run_bytes << layout.crew_shift);
        /* Float16 tiles are the operands themselves, which products under way still read. */
        if (std::is_same_v<Tile, HalfTile>)
            await_older_products<0>();
        Tile shares[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++)
            shares[i].template load<ReadPlain>(matrix,
                                               {stage + at.codes_at + i * Tile::code_bytes(matrix),
                                                stage + at.records_at + this->record_offset(i),
                                                stage + at.nest_at},
                                               team_lane());
        await_gate(&gates.inputs.full[at.inputs.stage], at.inputs.parity);
        const uint64_t rows = at.rows + (uint32_t)(at.inputs.stage * (RUN * Block::INPUT_BYTES / 16)
                                                   << layout.crew_shift);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            await_older_products<0>();
            if (i == 0 && at.held >= 0 && team_lane() == 0)
                arrive(&gates.inputs.free[at.held]);
            uint32_t a[TILE_STEPS][4];
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++)
                shares[i].decode(matrix, step, a[step]);
            hold_registers(a);
            begin_products();
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++)
                start_product(sums, a[step], rows + i * Block::INPUT_BYTES / 16 + 2 * step);
            end_products();
        }
        if (team_lane() == 0)
            arrive(&gates.weights.free[at.weights.stage]);
        at.held = at.inputs.stage;
        at.inputs.advance(layout.n_input_stages);
        at.weights.advance(layout.n_weight_stages);
    }

    /* A block on its own adds each slice to the earlier ones, and so has one part. */
    DEVICE_FN int count_parts() const
    {
        return this->is_in_cluster() ? matrix.n_slices : 1;
    }

    DEVICE_FN float4 *parts_of(int adding_team, int octet) const
    {
        char *start = shared + layout.sums_at + adding_team * layout.team_sum_bytes;
        return reinterpret_cast<float4 *>(start) + (octet >> sharing_shift) * count_parts() * TEAM +
               team_lane();
    }

    static DEVICE_FN float4 add(float4 a, float4 b)
    {
        return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
    }

    DEVICE_FN void send(int slice, const float (&sums)[OCTETS][4]) const
    {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const int adder = (tile * OCTETS + octet) & ((1 << sharing_shift) - 1);
            const int its_team =
                (adder & ((1 << layout.crew_shift) - 1)) * layout.block_tiles + tile;
            send_to_block(parts_of(its_team, octet) + slice * TEAM, sums[octet],
                          &gates.sums[its_team], adder >> layout.crew_shift);
        }
    }

    DEVICE_FN void keep(int slice, const float (&sums)[OCTETS][4]) const
    {
        if (matrix.n_slices == 1)
            sync_some(Block::RINGS_READ, layout.n_teams * TEAM);
        float4 *totals = parts_of(team, 0);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const float4 own = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
            totals[octet * TEAM] = slice > 0 ? add(totals[octet * TEAM], own) : own;
        }
    }

    DEVICE_FN void finish(const ps_gpu_product_args &product) const
    {
        const bool gated = product.matrix.gated;
        const int output = ((this->first_tile + tile) * TILE_ROWS >> gated) + team_lane() / 4;
        const OutputColumn columns[2] = {{product, output, false}, {product, output + 8, false}};
        const int end_row = min(this->first_row + OCTETS * 8, product.n_rows);
        /* Of the lane's two rows of the matrix, by this input row and the next. */
        const auto load_residuals = [&](int row) {
            const auto load = [&](const OutputColumn &column, int i) {
                return column.exists && row + i < end_row ? column.residual(row + i) : 0;
            };
            return make_float4(load(columns[0], 0), load(columns[0], 1),
                               gated ? 0 : load(columns[1], 0), gated ? 0 : load(columns[1], 1));
        };
        const int row_step = 8 << sharing_shift, n_parts = count_parts();
        int row = this->first_row + first_octet * 8 + team_lane() % 4 * 2;
        float4 residuals = load_residuals(row), ahead = load_residuals(row + row_step);
        const float4 *parts = parts_of(team, 0);
        await_gate(&gates.sums[team], 0);
        if (!columns[0].exists)
            return;
#pragma unroll 1
        for (; row < end_row; row += row_step, parts += n_parts * TEAM) {
            float4 total = parts[0];
            if (n_parts > 1) {
#pragma unroll
                for (int part = 1; part < MAX_SLICES; part++)
                    if (part < n_parts)
                        total = add(total, parts[part * TEAM]);
            }
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float sums[TILE_ROWS / 2 + 1]; /* as a tile's column has them */
                sums[0] = i ? total.y : total.x;
                sums[8] = i ? total.w : total.z;
                if (i == 0 || row + i < end_row)
                    columns[0].store(row + i, i ? residuals.y : residuals.x, sums, 0, 1);
                sums[0] = sums[8];
                if ((i == 0 || row + i < end_row) && !gated && columns[1].exists)
                    columns[1].store(row + i, i ? residuals.w : residuals.z, sums, 0, 1);
            }
            residuals = ahead;
            ahead = load_residuals(row + 2 * row_step);
        }
    }

    /* The two commonest endings get copies of `finish` without the others' branches. */
    template <bool GATED, ps_activation ACTIVATION, bool IS_HALF>
    DEVICE_FN bool finishes_as() const
    {
        ps_gpu_product_args known = args.product;
        if (known.matrix.gated != GATED || known.activation != ACTIVATION ||
            known.output.is_half != IS_HALF)
            return false;
        known.matrix.gated = GATED;
        known.activation = ACTIVATION;
        known.output.is_half = IS_HALF;
        known.accumulate = known.accumulate && !IS_HALF;
        finish(known);
        return true;
    }

    DEVICE_FN void run() const
    {
        if (team_lane() == 0) {
            const int n_own = (OCTETS - first_octet + (1 << sharing_shift) - 1) >> sharing_shift;
            const int n_sent = this->is_in_cluster() && has_tile ? n_own * matrix.n_slices : 0;
            make_gate(&gates.sums[team], 1);
            arrive_expecting(&gates.sums[team], n_sent * OCTET_SUM_BYTES);
        }
        publish_gates();
        sync_team();
        if (this->is_in_cluster())
            pass_cluster();
        Reader reader = start_reading();
        sync_some(Block::GATES_MADE, blockDim.x);
        if (this->is_in_cluster())
            await_cluster();
        await_earlier_kernels();
        if (has_tile)
            prefetch_line(matrix.factors + (this->first_tile + tile) * TILE_ROWS + team_lane() / 2);

#pragma unroll 1
        for (int own = 0; own < this->crew_slices; own++) {
            float sums[OCTETS][4] = {};
            hold_registers(sums);
#pragma unroll 1
            for (int run = layout.slice_runs; run > 0; run--)
                multiply_run(reader, sums);
            await_older_products<0>();
            hold_registers(sums);
            if (!this->is_in_cluster())
                keep(own, sums);
            else if (has_tile)
                send((this->first_crew + crew) * this->crew_slices + own, sums);
        }
        if (has_tile && !finishes_as<false, PS_ACTIVATION_NONE, false>() &&
            !finishes_as<true, PS_ACTIVATION_SILU, true>())
            finish(args.product);
    }
};

#endif

#endif
