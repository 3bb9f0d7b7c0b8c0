/* Writes a copy of a checkpoint in MLX's affine format. */
#ifndef PS_MODELS_QUANTIZE_H
#define PS_MODELS_QUANTIZE_H

#include <signal.h>

#include "base/settings.h"

/* Reads the model in `folder`, and writes settings->output with settings->bits and group_size. It
 * holds a few MiB of one tensor at a time. A failure leaves nothing behind, and so does a signal
 * handler that sets `*stop`. */
ps_status ps_quantize(const ps_settings *settings, const char *folder,
                      const volatile sig_atomic_t *stop, ps_error *error);

#endif
