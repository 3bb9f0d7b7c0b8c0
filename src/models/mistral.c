/* Mistral: the plain decoder with a sliding window. */
#include "models/family.h"

void ps_mistral_build(ps_builder *builder, const ps_config *config)
{
    const ps_decoder_options options = {.default_positions = 131072,
                                        .window = ps_decoder_window(config)};
    ps_decoder_build(builder, config, options);
}
