/* The kernel of batch.cuh's product, and how a matrix is cut into its blocks. */
#include "backends/gpu/kernels/product.cuh"

#ifdef __CUDACC__

#include <array>

#include "backends/gpu/kernels/batch.cuh"
#include "backends/gpu/kernels/product_prompt.cuh"

namespace
{

constexpr int LEAST_OCTETS = 4, MOST_OCTETS = 8;
constexpr int CLUSTER_SIZES = 4; /* 1, 2, 4 and 8 */

/* A fifth warpgroup leaves too few registers for 64 rows. */
constexpr int most_teams(int octets)
{
    return octets > LEAST_OCTETS ? MOST_BATCH_TEAMS - WARPGROUP_TEAMS : MOST_BATCH_TEAMS;
}

constexpr int most_threads(int octets)
{
    return (most_teams(octets) + FEEDING_TEAMS) * TEAM;
}

/* The grid is blocks of rows, each a cluster, by blocks of tiles. */
template <class Tile, int OCTETS>
KERNEL(most_threads(OCTETS), 1)
void batch_product(const __grid_constant__ BatchArgs args)
{
#if HAS_WARPGROUP_PRODUCTS
    allow_next_kernel();
    const BatchBlock<Tile, OCTETS> block(args);
    if (block.team >= args.layout.n_teams)
        FeedingTeam<Tile, OCTETS>{block}.run();
    else
        MultiplyingTeam<Tile, OCTETS>(block).run();
#endif
}

/* A cluster lies within one of the chip's parts, whose sizes differ from card to card, so large
 * clusters leave multiprocessors out. Any answer gives the same bits. */
int count_clusters_at_once(const ps_gpu_device *device, int cluster_shift)
{
    static const auto most_clusters = [] {
        std::array<int, CLUSTER_SIZES> counts = {INT32_MAX};
        for (int shift = 1; shift < CLUSTER_SIZES; shift++) {
            cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
            cluster.val.clusterDim = {1u << shift, 1, 1};
            const cudaLaunchConfig_t config = {
                1u << shift, most_threads(MOST_OCTETS), 0, nullptr, &cluster, 1};
            if (cudaOccupancyMaxActiveClusters(&counts[shift],
                                               batch_product<Affine4Tile, MOST_OCTETS>,
                                               &config) != cudaSuccess)
                (void)cudaGetLastError(); /* and the count stays 0 */
        }
        return counts;
    }();
    return PS_MIN(device->n_multiprocessors >> cluster_shift, most_clusters[cluster_shift]);
}

struct TileBytes {
    int codes, records, nest;
    int run_tiles;
};

struct Cut {
    int octets, block_tiles, cluster_shift, crew_shift;

    int n_teams() const
    {
        return block_tiles << crew_shift;
    }

    /* Of the crews that share a tile's slices. */
    int sharing_shift() const
    {
        return cluster_shift + crew_shift;
    }
};

int count_shared_bytes(const BatchLayout &layout)
{
    return B_ALIGNMENT + layout.gates_at + sizeof(BatchGates);
}

int count_slice_runs(const ps_gpu_matrix &matrix, int run_tiles)
{
    int most = 0;
    for (int slice = 0; slice < matrix.n_slices; slice++) {
        const int begin = matrix.column_tiles * slice / matrix.n_slices;
        const int end = matrix.column_tiles * (slice + 1) / matrix.n_slices;
        most = PS_MAX(most, PS_CEIL_DIV(end, run_tiles) - begin / run_tiles);
    }
    return most;
}

BatchLayout lay_out(const ps_gpu_matrix &matrix, TileBytes tile, Cut cut, int n_input_stages,
                    int n_weight_stages)
{
    BatchLayout layout = {cut.block_tiles,
                          cut.n_teams(),
                          cut.cluster_shift,
                          cut.crew_shift,
                          __builtin_ctz(matrix.n_slices),
                          count_slice_runs(matrix, tile.run_tiles)};
    const int n_runs = layout.slice_runs * matrix.n_slices >> cut.sharing_shift();
    layout.n_input_stages = PS_MIN(n_input_stages, n_runs);
    layout.n_weight_stages = PS_MIN(n_weight_stages, n_runs);

    if (tile.records)
        layout.run_record_bytes =
            PS_MAX(tile.run_tiles * TILE_COLUMNS >> matrix.record_shift, 1) * RECORD_BYTES;
    layout.weights_at = layout.n_input_stages * tile.run_tiles * cut.octets * OCTET_INPUT_BYTES
                        << cut.crew_shift;
    layout.records_at = layout.weights_at + cut.block_tiles * tile.run_tiles * tile.codes;
    layout.nests_at = layout.records_at + cut.block_tiles * layout.run_record_bytes;
    layout.run_bytes = layout.nests_at + cut.block_tiles * tile.nest - layout.weights_at;
    const int rings_end =
        layout.weights_at + (layout.n_weight_stages * layout.run_bytes << cut.crew_shift);

    const int n_parts = cut.cluster_shift ? matrix.n_slices : 1;
    layout.team_sum_bytes =
        PS_MAX(cut.octets >> cut.sharing_shift(), 1) * n_parts * OCTET_SUM_BYTES;
    layout.sums_at = matrix.n_slices > 1 ? rings_end : 0;
    layout.gates_at = PS_MAX(rings_end, layout.sums_at + layout.n_teams * layout.team_sum_bytes);
    return layout;
}

/* In nanoseconds, fitted to an H200 at 4 bits. */
int64_t estimate_time(const ps_gpu_device *device, const ps_gpu_product_args &product, Cut cut)
{
    const ps_gpu_matrix &matrix = product.matrix;
    const int n_at_once = count_clusters_at_once(device, cut.cluster_shift);
    if (n_at_once == 0)
        return INT64_MAX;
    const int64_t n_clusters = (int64_t)PS_CEIL_DIV(matrix.row_tiles, cut.block_tiles) *
                               PS_CEIL_DIV(product.n_rows, cut.octets * 8);
    const int per_tile = 80 + (35 + 5 * cut.octets) * cut.n_teams() / WARPGROUP_TEAMS +
                         50 * ((1 << cut.crew_shift) - 1);
    const int per_slice = 300 + (cut.cluster_shift ? 8 * cut.octets * cut.n_teams() : 0);
    const int per_block = 2500 + 100 * cut.n_teams();
    return PS_CEIL_DIV(n_clusters, n_at_once) *
           (per_block + ((int64_t)matrix.column_tiles * per_tile + matrix.n_slices * per_slice) /
                            (1 << cut.sharing_shift()));
}

/* It has no teams if nothing fits. */
BatchLayout choose_layout(const ps_gpu_device *device, const ps_gpu_product_args &product,
                          TileBytes tile, int octets)
{
    BatchLayout best = {};
    int64_t least_time = INT64_MAX;
    const auto consider = [&](Cut cut) {
        const int64_t time = estimate_time(device, product, cut);
        const auto try_stages = [&](int of_inputs, int of_weights) {
            const BatchLayout layout = lay_out(product.matrix, tile, cut, of_inputs, of_weights);
            if (time < least_time && count_shared_bytes(layout) <= device->block_shared_bytes) {
                best = layout;
                least_time = time;
            }
        };
        try_stages(MOST_STAGES, MOST_STAGES);
        try_stages(LEAST_STAGES, MOST_STAGES);
        try_stages(LEAST_STAGES, LEAST_STAGES);
    };
    for (int sharing = 0; 1 << sharing <= product.matrix.n_slices; sharing++)
        for (int cluster = sharing > 0; cluster <= sharing; cluster++)
            for (Cut cut = {octets, WARPGROUP_TEAMS, cluster, sharing - cluster};
                 cut.n_teams() <= most_teams(octets); cut.block_tiles += WARPGROUP_TEAMS)
                consider(cut);
    return best;
}

bool make_maps(TileBytes tile, int octets, BatchArgs &args)
{
    const ps_gpu_matrix &matrix = args.product.matrix;
    const auto map = [](CUtensorMap &to, const void *data, size_t row_bytes, size_t n_rows,
                        uint32_t box_bytes, uint32_t box_rows, bool is_swizzled) {
        return box_bytes == 0 || make_map({data, row_bytes, n_rows, row_bytes * n_rows, 1,
                                           box_bytes, box_rows, is_swizzled},
                                          &to);
    };
    const auto map_weights = [&](CUtensorMap &to, const char *data, int row_bytes, int box_bytes) {
        return map(to, data, row_bytes, matrix.row_tiles, box_bytes, args.layout.block_tiles,
                   false);
    };
    const int scale_bytes = matrix.n_records * RECORD_BYTES;
    return map(args.inputs, args.product.input.data, args.product.input.pitch * sizeof(uint16_t),
               args.product.n_rows, TILE_COLUMNS * sizeof(uint16_t), octets * 8, true) &&
           map_weights(args.codes, matrix.codes, matrix.column_tiles * tile.codes,
                       tile.run_tiles * tile.codes) &&
           map_weights(args.records, matrix.scales, scale_bytes, args.layout.run_record_bytes) &&
           map_weights(args.nests, matrix.scales, scale_bytes, tile.nest);
}

/* A single slice is a prompt row's sum, and above 32 rows that kernel is the faster. But it would
 * add to a residual in memory, which flushes subnormals. */
bool launch_as_prompt(ps_gpu_device *device, ps_gpu_product_args product)
{
    product.kind = PS_ROWS_PROMPT;
    return product.matrix.n_slices == 1 && !product.accumulate &&
           launch_prompt_product(device, product);
}

} // namespace

bool launch_batch_product(ps_gpu_device *device, const ps_gpu_product_args &product)
{
    if (!device->warpgroup_products || product.kind != PS_ROWS_GENERATED || product.groups)
        return false;
    const ps_gpu_matrix &matrix = product.matrix;
    if (product.n_rows > LEAST_OCTETS * 8 && launch_as_prompt(device, product))
        return true;
    const int octets = product.n_rows <= LEAST_OCTETS * 8 ? LEAST_OCTETS : MOST_OCTETS;
    TileBytes tile = {};
    void (*kernel)(BatchArgs) = nullptr;
    with_tuned_tile_type(matrix, [&](auto empty) {
        using Tile = decltype(empty);
        tile = {Tile::code_bytes(matrix), Tile::record_bytes(matrix), Tile::nest_bytes(matrix),
                RUN_TILES<Tile>};
        kernel = octets == LEAST_OCTETS ? batch_product<Tile, LEAST_OCTETS>
                                        : batch_product<Tile, MOST_OCTETS>;
    });
    BatchArgs args = {};
    args.product = product;
    const BatchLayout &layout = args.layout = choose_layout(device, product, tile, octets);
    if (!layout.n_teams || (!device->census && !make_maps(tile, octets, args)))
        return false;
    /* With room for two, some multiprocessors would get two blocks while others get none. */
    const size_t shared_bytes =
        PS_MAX(count_shared_bytes(layout), device->multiprocessor_shared_bytes / 2);
    const ps_gpu_shape shape = {
        {(uint32_t)PS_CEIL_DIV(product.n_rows, octets * 8) << layout.cluster_shift,
         (uint32_t)PS_CEIL_DIV(matrix.row_tiles, layout.block_tiles), 1},
        (uint32_t)(layout.n_teams + FEEDING_TEAMS) * TEAM,
        shared_bytes};
    if (device->census)
        ps_gpu_list_launch(device->census);
    else
        ps_gpu_launch_clusters(device, (const void *)kernel, shape, 1 << layout.cluster_shift,
                               &args);
    return true;
}

#else

bool launch_batch_product(ps_gpu_device *, const ps_gpu_product_args &)
{
    return false;
}

#endif
