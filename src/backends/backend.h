/* What the engine needs from a device. */
#ifndef PS_BACKENDS_BACKEND_H
#define PS_BACKENDS_BACKEND_H

#include "backends/collectives.h"
#include "backends/trace.h"
#include "base/settings.h"
#include "base/system.h"
#include "plan/fusion.h"
#include "plan/split.h"
#include "plan/step.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Memory that loading a plan takes on the device, in bytes. */
typedef struct {
    size_t weights;
    size_t cache; /* pages, states and dequantised copies */
    size_t scratch;
} ps_footprint;

typedef struct ps_backend ps_backend;

/* A buffer's rows in RAM, `pitch` floats apart. */
typedef struct {
    float *values;
    size_t pitch;
} ps_host_rows;

typedef struct {
    /* Steps may still be in flight. */
    void (*destroy)(ps_backend *backend);
    /* Bytes that the device could still give. */
    size_t (*free_bytes)(const ps_backend *backend);
    ps_footprint (*footprint)(const ps_backend *backend, const ps_plan *plan,
                              const ps_limits *limits);
    /* Called once. Repacks the weights and allocates all that a step needs. The plan is borrowed
     * until the back end is destroyed. */
    ps_status (*load)(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                      ps_error *error);
    /* Starts a step. Nothing of `step` is used after the call. Steps run in order. The
     * drafter's don't count as in flight, and at most PS_MAX_DRAFTER_STEPS go with one that does.
     */
    ps_status (*submit)(ps_backend *backend, const ps_step *step, ps_error *error);
    /* Finishes the latest step if it has masks_follow, before another with outputs is submitted.
     * `masks` has an entry, or NULL, for each of its outputs. Only a back end with two steps in
     * flight needs it.
     */
    ps_status (*draw)(ps_backend *backend, const ps_token_set *const *masks, ps_error *error);
    /* Waits for the oldest step that is not yet collected and writes one entry for each output. */
    ps_status (*collect)(ps_backend *backend, ps_sampled *sampled, ps_error *error);
    /* Copies [vocab_size] logits of one output of the last step, once all steps are collected. */
    ps_status (*read_logits)(ps_backend *backend, int32_t output, float *logits, ps_error *error);
    /* Replaces them, for a step that is sample_only. Sampling leaves logits as they are. */
    ps_status (*write_logits)(ps_backend *backend, int32_t output, const float *logits,
                              ps_error *error);
    /* For a plan that pools, in place of `collect`: waits for the one step in flight, and writes a
     * row of the pool's input's width for each of its outputs. A span has at most one. */
    ps_status (*read_pooled)(ps_backend *backend, float *rows, ps_error *error);
    /* Times reading the device's memory. Called before `load`; it keeps nothing allocated. */
    ps_status (*measure_bandwidth)(ps_backend *backend, double *bytes_per_second, ps_error *error);
    /* How many rows have chosen each routed expert since `load`, op after op, modulo 2^32. All
     * steps must be collected. */
    ps_status (*read_expert_counts)(ps_backend *backend, uint32_t *counts, ps_error *error);
    /* For a benchmark: gives every position of the cache some finite values that differ. Only a
     * tuned back end has it. All steps must be collected. */
    ps_status (*fill_cache)(ps_backend *backend, ps_error *error);
    /* These two are for the profiler, and ref has neither. The first gives the action, or the part
     * of one, behind each dispatch of a step in which `n_rows` sequences decode, copies aside. The
     * caller frees the list, whatever the result. */
    ps_status (*list_dispatches)(ps_backend *backend, int32_t n_rows, ps_actions *dispatches,
                                 ps_error *error);
    /* Adds all dispatches to `trace` until it is called with NULL, and only then may the trace be
     * read. All steps must be collected. */
    ps_status (*set_trace)(ps_backend *backend, ps_trace *trace, ps_error *error);
    /* Only a GPU has it. Called before `load`, which then gets the split's device part, while
     * `host` loads the other. Both are borrowed until the back end is destroyed. */
    void (*offload)(ps_backend *backend, const ps_split *split, ps_backend *host);
    /* Only the CPU has it. Runs the stretch on all rows of the step. `buffers` has the rows of each
     * of the stretch's, and the first get the result. */
    void (*run_stretch)(ps_backend *backend, const ps_step *step, const ps_stretch *stretch,
                        const ps_host_rows *buffers);
} ps_backend_ops;

/* The first member of each back end's own struct. One thread at a time may use it. */
struct ps_backend {
    const ps_backend_ops *ops;
    char description[320];   /* "cpu (AVX-512, 8 threads)" */
    int32_t steps_in_flight; /* 1 or 2: how many steps may be submitted and not yet collected */
    int32_t step_rows;       /* a good budget of rows for a step */
    /* The most prompt rows in a step that also has generated ones, which wait for it; 0: any. */
    int32_t prompt_rows_beside_replies;
    bool kinds_agree; /* prompt rows and generated rows give the same bits */
    bool is_gpu;      /* set by ps_backend_open */
    bool borrows_ram; /* an integrated GPU, whose free bytes are the CPU's too */
    /* Kind, model and kernel set, under which tuning is stored: "cpu (AMD EPYC 9654, AVX-512)". */
    char identity[320];
    unsigned pci_vendor;         /* of a real GPU; else 0 */
    char pci_address[24];        /* "0000:1b:00.0" */
    size_t bandwidth_test_bytes; /* the most memory for measure_bandwidth; 0: what it likes */
    /* Products of long prompts with quantised matrices, by whether they had a dequantised copy. */
    int64_t n_copy_hits, n_copy_misses;
    /* To run a shard (plan/shard.h), set before `footprint` and `load`. Borrowed until the back end
     * is destroyed. All ranks then load with the same limits, and submit the same steps. `load` may
     * gather too. After a failed exchange, the back end is only good for destroying. */
    ps_collectives *collectives;
};

/* The most prompt rows that the device wants in a step. */
static inline int32_t ps_backend_prompt_rows(const ps_backend *backend, bool beside_replies)
{
    const int32_t limit = beside_replies ? backend->prompt_rows_beside_replies : 0;
    return limit ? limit : INT32_MAX;
}

static inline size_t ps_backend_bandwidth_room(const ps_backend *backend)
{
    const size_t room = backend->ops->free_bytes(backend) / 2, most = backend->bandwidth_test_bytes;
    return most ? PS_MIN(room, most) : room;
}

/* Opens the device that the settings ask for, or the best one present. Logs its description, and
 * why a GPU that is present went unused. */
ps_status ps_backend_open(const ps_settings *settings, ps_backend **backend, ps_error *error);
void ps_backend_destroy(ps_backend *backend);
/* Sets the identity of a back end that runs on this machine's processor. */
void ps_backend_identify_host(ps_backend *backend, const char *kind, const char *kernel_set);

ps_status ps_ref_open(const ps_settings *settings, ps_backend **backend, ps_error *error);
ps_status ps_cpu_open(const ps_settings *settings, ps_backend **backend, ps_error *error);
/* Only in a build with a GPU tree (PS_HAVE_GPU). */
ps_status ps_gpu_open(const ps_settings *settings, ps_backend **backend, ps_error *error);

#ifdef __cplusplus
}
#endif

#endif
