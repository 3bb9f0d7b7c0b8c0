/* What the kernels for prompts' attention share. */
#ifndef PS_BACKENDS_GPU_ATTENTION_PROMPT_CUH
#define PS_BACKENDS_GPU_ATTENTION_PROMPT_CUH

#include "backends/gpu/kernels/attention.cuh"

/* The queries of a span that share a key-value head, numbered by row and then by head. */
struct SpanQueries {
    int first_row, n_rows, slot, first_position;
    int kv_head, group;
    bool bidirectional;

    SpanQueries() = default;

    DEVICE_FN SpanQueries(const ps_gpu_attention_args &args, int span, int of_kv_head)
        : first_row(args.spans[span].first_row), n_rows(args.spans[span].n_rows),
          slot(args.rows[first_row].slot), first_position(args.rows[first_row].position),
          kv_head(of_kv_head), group(args.n_heads / args.n_kv_heads),
          bidirectional(args.bidirectional)
    {
    }

    DEVICE_FN int count() const
    {
        return n_rows * group;
    }

    DEVICE_FN int row(int query) const
    {
        return first_row + query / group;
    }

    DEVICE_FN int head(int query) const
    {
        return kv_head * group + query % group;
    }

    DEVICE_FN int position(int query) const
    {
        return first_position + query / group;
    }

    DEVICE_FN int last_visible(int query) const
    {
        return position(bidirectional ? count() - 1 : query);
    }
};

/* Launches Hopper's kernel if it suits the device and the op. The step has no say in that. */
bool attend_by_warpgroups(ps_gpu_device *device, const ps_gpu_attention_args &args);

#endif
