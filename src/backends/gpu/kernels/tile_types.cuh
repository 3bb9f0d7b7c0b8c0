/* Picks a kernel by its matrix's tile type. A type costs compile time in each kernel that has it.
 */
#ifndef PS_BACKENDS_GPU_TILE_TYPES_CUH
#define PS_BACKENDS_GPU_TILE_TYPES_CUH

#include "backends/gpu/kernels/code_tile.cuh"

using AnyCodeTile = CodeTile<ANY, ANY, ANY, ANY>;
using AnyAffineTile = CodeTile<ANY, PS_LEVELS_UNSIGNED, PS_GPU_RECORDS_AFFINE, ANY>;
using Affine4Tile = CodeTile<4, PS_LEVELS_UNSIGNED, PS_GPU_RECORDS_AFFINE, 1>;
using Affine8Tile = CodeTile<8, PS_LEVELS_UNSIGNED, PS_GPU_RECORDS_AFFINE, 1>;
using Q4Tile = CodeTile<4, PS_LEVELS_CENTRED, PS_GPU_RECORDS_SCALES, 1>;
using Q8Tile = CodeTile<8, PS_LEVELS_CENTRED, PS_GPU_RECORDS_SCALES, 1>;
using Mxfp4Tile = CodeTile<4, PS_LEVELS_E2M1, PS_GPU_RECORDS_SCALES, 1>;
using Q4KTile = CodeTile<4, PS_LEVELS_UNSIGNED, PS_GPU_RECORDS_FACTOR_PAIRS, 1>;
using Q5KTile = CodeTile<5, PS_LEVELS_UNSIGNED, PS_GPU_RECORDS_FACTOR_PAIRS, 1>;
using Q6KTile = CodeTile<6, PS_LEVELS_CENTRED, PS_GPU_RECORDS_FACTORS, 1>;

/* Calls `use` with an empty tile of the matrix's layout: for codes, of the first of `Preferred`
 * that suits it, if there is one. */
template <class... Preferred, class Use>
void with_tile_type(const ps_gpu_matrix &matrix, Use use)
{
    if (matrix.bits == 16)
        use(HalfTile{});
    else if (matrix.is_fp8)
        use(Fp8Tile{});
    else if (!((Preferred::suits(matrix) && (use(Preferred{}), true)) || ...))
        use(AnyCodeTile{});
}

/* For the products. On an H100 the wide one takes 2.4 times as long with AnyCodeTile. */
template <class Use>
void with_tuned_tile_type(const ps_gpu_matrix &matrix, Use use)
{
#if defined(__HIP__) || defined(__SANITIZE_ADDRESS__) /* where each takes longer to compile */
    with_tile_type<Affine4Tile, Q8Tile, Mxfp4Tile, Q4KTile, Q6KTile>(matrix, use);
#else
    with_tile_type<Affine4Tile, Affine8Tile, AnyAffineTile, Q4Tile, Q8Tile, Mxfp4Tile, Q4KTile,
                   Q5KTile, Q6KTile>(matrix, use);
#endif
}

#endif
