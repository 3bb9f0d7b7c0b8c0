/* Compiles every kernel for the instruction set of the file that includes it. */
#ifndef PS_BACKENDS_CPU_SIMD_KERNEL_TABLE_H
#define PS_BACKENDS_CPU_SIMD_KERNEL_TABLE_H

#include "backends/cpu/simd/indexer.h"
#include "backends/cpu/simd/latent.h"
#include "backends/cpu/simd/mixer.h"

/* `products` is empty, or the prefix of the set's own functions for them. */
#define KERNEL_TABLE_WITH(products, matrix_units, set_name, setting, supported)                    \
    {                                                                                              \
        .name = (set_name), .level = (setting), .is_supported = (supported), .lanes = LANES,       \
        .has_matrix_units = (matrix_units), .prepare = products##prepare,                          \
        .prepare_slice = products##prepare_slice, .place = products##place,                        \
        .multiply = products##multiply, .store = store, .attend = attend,                          \
        .store_latent = store_latent, .attend_latents = attend_latents,                            \
        .store_index = store_index, .score_index = score_index,                                    \
        .select_positions = select_positions, .norm = norm_row, .convolve = convolve,              \
        .scale_to_length = scale_to_length, .scan = scan, .gate = gate, .gate_runs = gate_runs,    \
        .add_scaled = add_scaled, .stream = stream,                                                \
    }

#define KERNEL_TABLE(...) KERNEL_TABLE_WITH(, false, __VA_ARGS__)

#endif
