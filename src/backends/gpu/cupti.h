/* Tracing NVIDIA GPUs with CUPTI, which is loaded only when a trace begins. A process can have one
 * trace at a time. */
#ifndef PS_BACKENDS_GPU_CUPTI_H
#define PS_BACKENDS_GPU_CUPTI_H

#include "backends/trace.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `cuda_major` is the version of the runtime that the program was built with. */
ps_status ps_cupti_begin(int cuda_major, ps_trace *trace, ps_error *error);
/* The GPU must have finished. Until this returns, another thread may be writing the trace. */
void ps_cupti_end(void);

#ifdef __cplusplus
}
#endif

#endif
