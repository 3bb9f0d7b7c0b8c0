/* Phi-3 and Phi-4: the plain decoder with its matrices joined. */
#include "models/family.h"

void ps_phi3_build(ps_builder *builder, const ps_config *config)
{
    const ps_decoder_options options = {
        .default_positions = 4096,
        .default_epsilon = 1e-5,
        .joined = true,
        .window = ps_config_has(config, "sliding_window") ? ps_decoder_window(config) : 0,
    };
    ps_decoder_build(builder, config, options);
}
