/* A model as data: a static list of coarse ops, which every back end walks. */
#ifndef PS_PLAN_PLAN_H
#define PS_PLAN_PLAN_H

#include "base/settings.h"
#include "format/weight.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Ops name buffers, weights and vectors by their index in the plan. */
enum { PS_NONE = -1 };
enum {
    PS_MAX_HEAD_SIZE = 256,
    PS_MAX_STATE_SIZE = 256,
    PS_MAX_NORM_GROUPS = 64,
    PS_MAX_EXPERTS = 1024,
    PS_MAX_PICKS = 32, /* experts that one row goes through, shared ones included */
    PS_CONV_TAPS = 4,
    PS_MAX_LATENT_SIZE = 512,
    PS_MAX_LATENT_ROPE_SIZE = 64,
    PS_MAX_INDEX_HEADS = 64,
    PS_MAX_INDEX_HEAD_SIZE = 128,
    PS_MAX_INDEX_TOP_K = 1 << 14,
};

/* Norm weights, biases and rope frequencies: small, so they are read when the plan is built. */
typedef struct {
    int32_t size;
    float *values;
} ps_vector;

/* Activations, [rows of the step, width]. Every layer uses the same few. */
typedef struct {
    int32_t width;
    const char *name;
} ps_activation_buffer;

typedef enum { PS_NORM_NONE, PS_NORM_RMS, PS_NORM_LAYER } ps_norm_kind;

typedef struct {
    ps_norm_kind kind;
    float epsilon;
    int32_t weight; /* vector */
    int32_t bias;   /* vector or PS_NONE */
    /* Above 1, only in a product's RMS norm: so many equal parts of the row are normed apart. */
    int32_t n_groups;
} ps_norm;

typedef enum {
    PS_ACTIVATION_NONE,
    PS_ACTIVATION_SILU,
    PS_ACTIVATION_GELU_TANH,
    PS_ACTIVATION_GELU_ERF,
    PS_ACTIVATION_RELU_SQUARED,
    /* These two take the op's `limit`. */
    PS_ACTIVATION_SOFTCAP, /* limit * tanh(y / limit) */
    /* Only gated. With g = min(gate, limit) and u = the value clamped to +-limit, the result is
     * (u + 1) * g * sigmoid(1.702 * g). */
    PS_ACTIVATION_CLAMPED_SWIGLU,
} ps_activation;

/* output = gain * (table[token] + position_table[position] + segments[segment]), at the start of a
 * row that may be wider than the table's. */
typedef struct {
    int32_t table;          /* weight; a tied head names the same one */
    int32_t position_table; /* weight or PS_NONE */
    float gain;
    int32_t segments; /* vector [2, the table's columns] or PS_NONE; see ps_span.second_segment */
    /* The token of the table's first row. In a shard, a token outside the table has zeros. */
    int32_t first_token;
} ps_embed_op;

/* y = gain * (weight . norm(input) + bias). The result is activation(y) or, when gated,
 * activation(first half of y) * second half of y. A gated weight has no other use. */
typedef struct {
    ps_norm norm;
    int32_t weight;
    int32_t bias; /* vector of the weight's rows, or PS_NONE */
    ps_activation activation;
    bool gated;
    bool accumulate;       /* adds the result to the output: a residual connection */
    int32_t output_column; /* where the result starts in the output's rows, or the logits' */
    float gain;
    bool precise; /* a choice hangs on the result, so its inputs keep more than 8 bits */
    float limit;  /* of the activation */
} ps_product_op;

/* A norm that follows a block: output = norm(input), or with `accumulate` output += norm(input).
 * Without it the two may be one buffer. The norm has one group. */
typedef struct {
    ps_norm norm;
    bool accumulate;
} ps_norm_op;

/* Multiplies element i of the output's row, in place, by sigmoid(input[input_column + i / run]). */
typedef struct {
    int32_t input_column, run;
} ps_gate_op;

typedef enum { PS_POOLING_FIRST, PS_POOLING_MEAN, PS_POOLING_LAST } ps_pooling;

/* Ends a plan that gives a vector for a sequence instead of tokens. For each span with an output,
 * that is norm(input) of its first row or its last, or the mean of those of all its rows, summed in
 * order. It has no output buffer: see the back end's read_pooled. */
typedef struct {
    ps_norm norm;
    ps_pooling pooling;
} ps_pool_op;

/* PS_CACHE_Q8 cuts one position's key or value head into groups, of which the last may be short.
 * With m as a group's largest magnitude, its scale is m / 127 as a float16, and an element's code
 * is the whole number nearest to element * (127 / m). Attention sees code * scale, also at a row's
 * own position. docs/kv-cache.md has the measurements behind the group's size. */
enum { PS_CACHE_GROUP = 32, PS_CACHE_MAX_CODE = 127 };

/* Of one position's key or value head. */
static inline size_t ps_cache_head_bytes(ps_cache_type type, int32_t head_size)
{
    const size_t size = head_size, n_groups = (size + PS_CACHE_GROUP - 1) / PS_CACHE_GROUP;
    return type == PS_CACHE_Q8 ? size + n_groups * sizeof(uint16_t) : size * sizeof(uint16_t);
}

/* An input row starts with [queries | keys | values], head after head. Each query and key head is
 * normed, then turned; keys and values go to the cache; the output is [n_heads, head_size]. Query
 * head h reads key-value head h / (n_heads / n_kv_heads). */
typedef struct {
    int32_t n_heads, n_kv_heads, head_size;
    float scale;                  /* of the scores */
    int32_t window;               /* position p sees p - window + 1 to p; 0: all up to p */
    ps_norm query_norm, key_norm; /* RMS over one head, or none */
    /* A vector of n frequencies, or PS_NONE. Elements i < n and i + n of a head turn by the
     * float32 product position * frequency[i], with cosine and sine times rope_gain. */
    int32_t rope;
    float rope_gain;
    ps_cache_type key_type, value_type;
    /* A vector [n_heads] or PS_NONE: one more logit in each softmax, unscaled and without a value.
     */
    int32_t sinks;
    bool bidirectional; /* a row sees all rows of its span, which is a whole prompt; no window */
} ps_attention_op;

/* With n frequencies, pair i < n turns by the float32 product position * frequency[i], with cosine
 * and sine times `gain`. */
typedef struct {
    int32_t frequencies; /* vector */
    float gain;
    bool adjacent; /* pair i is the elements 2i and 2i + 1; else i and i + n */
} ps_rope;

/* Latent attention, in its absorbed form. An input row starts with the queries, [n_heads, key_size
 * | rope_size], and a row of `latents` with [latent_size | rope_size]. The output is [n_heads,
 * value_size].
 *
 *   turn    the latent is normed and all rope parts are turned. The cache gets [latent | rope part]
 *   absorb  a head's query becomes [its key weight . its first part | its rope part]
 *   attend  softmax(scale * query . cached row) weighs the latents of the positions that it sees
 *   expand  a head's output is its value weight . that mean */
typedef struct {
    int32_t n_heads, latent_size, rope_size, key_size, value_size;
    int32_t latents;     /* buffer */
    ps_norm latent_norm; /* RMS */
    ps_rope rope;        /* of all rope_size elements */
    float scale;
    /* Head h has the weights keys + h, [latent_size, key_size], and values + h, [value_size,
     * latent_size]. All heads' have one format. */
    int32_t keys, values;
    /* 0: a row sees every position up to its own. Else it sees those that the last indexer before
     * this op chose, which has this top_k. */
    int32_t top_k;
} ps_latent_op;

/* Chooses the positions that a row attends to; it has no output buffer. The input has the queries,
 * [n_heads, head_size], from query_column on. `keys` has [head_size | a weight for each head] from
 * key_column on.
 *
 *   turn    the key is normed, and the start of the key and of each query is turned. Each is then
 *           a scale and FP8 codes (base/fp8.h), and the key's go to the cache
 *   score   position t, up to the row's own, scores its key's scale times the sum over the heads
 *           of gain * weight * the query's scale * max(the query's codes . the key's codes, 0)
 *   select  keeps the top_k best, or all if there are no more. Ties go to the lower position */
typedef struct {
    int32_t n_heads, head_size, top_k;
    int32_t query_column;
    int32_t keys, key_column; /* a buffer, and a place in it */
    ps_norm key_norm;         /* a layer norm */
    ps_rope rope;
    float gain;
    bool rounds_scales; /* up to powers of two */
} ps_indexer_op;

/* Keeps norm(input), a row's hidden state, for the MTP layer (plan/drafting.h). It has no output
 * buffer. */
typedef struct {
    ps_norm norm;
} ps_keep_op;

/* Writes the kept hidden state of the position before the row's token. It has no input buffer. */
typedef struct {
    int32_t output_column, width;
} ps_recall_op;

/* Mamba-2's mixer, between its two products. An input row is [z | x | B | C | dt], where z and x
 * are [n_heads, head_size], B and C are [n_groups, state_size] and dt is [n_heads].
 *
 *   convolve  x, B and C become silu(conv_bias + the taps times the last PS_CONV_TAPS inputs),
 *             and dt becomes softplus(dt + step_bias), clamped
 *   scan      each head has a state S, [head_size, state_size], and the B and C of group
 *             head / (n_heads / n_groups): S = exp(rate * dt) * S + dt * x B', y = S C + skip * x
 *   gate      the output is y * silu(z)
 *
 * A gated delta net is the same op with another scan. Its values are x, its keys B and its queries
 * C, and its input row ends with [dt | b], where b is [n_heads] too. It has no `skip`.
 *
 *   convolve  as above; then each group's B and C are divided by sqrt(their squares' sum + 1e-6),
 *             C also by sqrt(state_size), and b becomes sigmoid(b)
 *   scan      S = exp(rate * dt) * S, then S += b * (x - S B) B', and y = S C
 *   gate      the output is head_norm(y) * silu(z)
 *
 * plan/state.h says how a sequence's state goes from step to step. */
typedef enum { PS_MIXER_MAMBA, PS_MIXER_DELTA } ps_mixer_kind;

typedef struct {
    int32_t n_heads, head_size, n_groups, state_size;
    int32_t
        taps; /* vector [PS_CONV_TAPS, x | B | C], oldest first; a short kernel starts with 0s */
    int32_t conv_bias;             /* vector [x | B | C] */
    int32_t step_bias, rate, skip; /* vectors [n_heads]; rates are negative */
    float min_step, max_step;
    ps_mixer_kind kind;
    /* Only of a delta net: */
    ps_norm head_norm; /* RMS over one head */
    bool groups_cycle; /* a head's group is head % n_groups */
} ps_mixer_op;

static inline int32_t ps_mixer_inner_width(const ps_mixer_op *op)
{
    return op->n_heads * op->head_size;
}

/* Of [x | B | C]. */
static inline int32_t ps_mixer_conv_width(const ps_mixer_op *op)
{
    return ps_mixer_inner_width(op) + 2 * op->n_groups * op->state_size;
}

typedef enum { PS_SCORES_SOFTMAX, PS_SCORES_SIGMOID } ps_scoring;

/* How a router's logits choose experts. Softmax ranks them by logit, and sigmoid by score plus the
 * op's score_bias. With several groups, only the n_kept_groups whose two best add up to the most
 * take part. Ties go to the lower index. An expert's weight is its score, over the sum of the
 * chosen scores when `normalise` is set, times `gain`. */
typedef struct {
    ps_scoring scoring;
    int32_t n_experts, n_chosen;
    int32_t n_groups, n_kept_groups; /* both 1 without groups */
    bool normalise;
    float gain;
    /* Experts after the n_experts, which every row takes, with the weight shared_gain. */
    int32_t n_shared;
    float shared_gain;
    bool shared_is_gated; /* times the sigmoid of one more logit, which follows the others */
} ps_expert_rule;

/* A row's picks are its chosen experts, best first, and then the shared ones. */
static inline int32_t ps_rule_picks(const ps_expert_rule *rule)
{
    return rule->n_chosen + rule->n_shared;
}

static inline int32_t ps_rule_experts(const ps_expert_rule *rule)
{
    return rule->n_experts + rule->n_shared;
}

/* Adds to the output, for each of a row's picks in order, its weight times
 * (down . activation(up . norm(input) + up_bias) + down_bias), gated as in a product if `up` is.
 * The input and the output are the same buffer.
 *
 * In a shard they differ, and the output starts from zeros. Every rank makes and counts all picks,
 * but leaves out those of experts that it doesn't hold. Its weights and biases are those of the
 * held ones only, in the places that ps_experts_place gives. */
typedef struct {
    ps_norm norm;
    int32_t logits; /* buffer [n_experts], from the router's product */
    ps_expert_rule rule;
    int32_t score_bias; /* vector [n_experts] or PS_NONE */
    int32_t up, down;   /* expert e has the weights up + e and down + e, of one shape and format */
    ps_activation activation;
    float limit;                /* of the activation */
    int32_t up_bias, down_bias; /* vectors [experts, their weight's rows], or both PS_NONE */
    int32_t rank, n_ranks;      /* of a shard; else 0 */
} ps_experts_op;

/* Experts are dealt to the ranks in turn, which spreads the shared ones and those of a group.
 * Returns an expert's place among those that the op holds, or PS_NONE. */
static inline int32_t ps_experts_place(const ps_experts_op *op, int32_t expert)
{
    if (!op->n_ranks)
        return expert;
    return expert % op->n_ranks == op->rank ? expert / op->n_ranks : PS_NONE;
}

/* How many it holds, shared ones included: at least one. */
static inline int32_t ps_experts_held(const ps_experts_op *op)
{
    const int32_t count = ps_rule_experts(&op->rule);
    return op->n_ranks ? (count - op->rank + op->n_ranks - 1) / op->n_ranks : count;
}

/* Where the ranks of a sharded plan meet (plan/shard.h). Each is one all-gather of floats, and each
 * sum goes in rank order, ((first + second) + third) + ..., so all ranks get the same bits.
 *
 *   SUM     s = the sum of the ranks' inputs, which are `width` wide. The start of the output's row
 *           becomes s, or with `accumulate` itself + s
 *   NORM    an RMS norm, in place, of a row that `n_sharing` consecutive ranks each have `width`
 *           elements of. Each gives the sum of its squares. The norm's weight is the rank's part
 *   LOGITS  follows PS_OP_LOGITS, has its rows, and has no buffers. Rank r has made the logits from
 *           r * width on, `width` of them or as many as are left, and gets the others' */
typedef enum { PS_EXCHANGE_SUM, PS_EXCHANGE_NORM, PS_EXCHANGE_LOGITS } ps_exchange_kind;

typedef struct {
    ps_exchange_kind kind;
    int32_t width;
    bool accumulate;
    ps_norm norm;
    int32_t n_sharing;
} ps_exchange_op;

/* Floats that each rank gives for a row. */
static inline int32_t ps_exchange_floats(const ps_exchange_op *op)
{
    return op->kind == PS_EXCHANGE_NORM ? 1 : op->width;
}

typedef enum {
    PS_OP_EMBED,
    PS_OP_PRODUCT,
    PS_OP_ATTENTION, /* each has its own part of every cache page */
    PS_OP_LATENT,    /* likewise */
    PS_OP_INDEXER,   /* likewise */
    PS_OP_MIXER,     /* each has its own part of every state */
    PS_OP_EXPERTS,
    PS_OP_NORM,
    PS_OP_GATE,
    PS_OP_KEEP,
    PS_OP_RECALL,
    PS_OP_LOGITS, /* a product over only the step's output rows, into the logits */
    PS_OP_SAMPLE, /* one token for each row of the logits */
    PS_OP_POOL,
    PS_OP_EXCHANGE, /* only in a shard */
} ps_op_kind;

typedef struct {
    ps_op_kind kind;
    const char *role;      /* "qkv", "attention", "mlp_down": the same in every layer */
    int32_t layer;         /* or PS_NONE */
    int32_t input, output; /* buffers, which differ unless an op says so; PS_NONE: tokens, logits */
    union {
        ps_embed_op embed;
        ps_product_op product; /* also of PS_OP_LOGITS */
        ps_attention_op attention;
        ps_latent_op latent;
        ps_indexer_op indexer;
        ps_mixer_op mixer;
        ps_keep_op keep;
        ps_recall_op recall;
        ps_experts_op experts;
        ps_norm_op norm;
        ps_gate_op gate;
        ps_pool_op pool;
        ps_exchange_op exchange;
    };
} ps_op;

typedef enum { PS_DRAFTER_NONE, PS_DRAFTER_MTP, PS_DRAFTER_MODEL } ps_drafter;

/* The target model's ops, and then those of its drafter if it has one (plan/drafting.h). Each part
 * starts with PS_OP_EMBED and ends with PS_OP_LOGITS and PS_OP_SAMPLE. A plan that pools ends with
 * PS_OP_POOL instead, and has no drafter. In a shard an exchange comes between the logits and the
 * sampler. Immutable once loaded. */
typedef struct ps_plan {
    int32_t vocab_size;
    int32_t max_positions; /* the longest sequence that the config allows */
    struct {
        int32_t n_ops, n_buffers, n_weights, n_vectors;
    } target; /* how many of each list are the target's */
    ps_drafter drafter;
    int32_t drafter_positions; /* the longest sequence that it allows */
    bool drafts_reuse_choices; /* see ps_step.reuses_choices */
    int32_t n_ops, n_buffers, n_weights, n_vectors;
    ps_op *ops;
    ps_activation_buffer *buffers;
    ps_weight *weights;
    ps_vector *vectors;
    int32_t rank, n_ranks; /* of a shard, which is one of at least two; else 0 */
} ps_plan;

void ps_plan_destroy(ps_plan *plan);
/* For the target and its drafter, before a back end has the plan. Latent attention refuses any type
 * but float16. */
ps_status ps_plan_set_cache_types(ps_plan *plan, ps_cache_type keys, ps_cache_type values,
                                  ps_error *error);

/* The target's ops or the drafter's. */
typedef struct {
    const ps_op *begin, *end;
} ps_part;

static inline ps_part ps_plan_part(const ps_plan *plan, bool of_drafter)
{
    const ps_op *split = plan->ops + plan->target.n_ops;
    const ps_part target = {plan->ops, split}, drafter = {split, plan->ops + plan->n_ops};
    return of_drafter ? drafter : target;
}

int32_t ps_part_count(ps_part part, ps_op_kind kind);

static inline bool ps_op_has_pages(const ps_op *op)
{
    return op->kind == PS_OP_ATTENTION || op->kind == PS_OP_LATENT || op->kind == PS_OP_INDEXER;
}

/* Its last op if that pools, else NULL. */
static inline const ps_op *ps_plan_pool(const ps_plan *plan)
{
    const ps_op *last = plan->ops + plan->n_ops - 1;
    return plan->n_ops > 0 && last->kind == PS_OP_POOL ? last : NULL;
}

/* Whether each prompt must run as one span, from position 0 and with nothing from the cache. */
bool ps_plan_needs_whole_prompts(const ps_plan *plan);

/* Bytes of all weights, as their formats store them. */
size_t ps_plan_weight_bytes(const ps_plan *plan);
/* Bytes of weights that an op reads in a step. For several rows it counts the experts that they
 * would choose on average, if all were as likely. */
size_t ps_op_weight_bytes(const ps_plan *plan, const ps_op *op, int32_t n_rows);
size_t ps_part_weight_bytes(const ps_plan *plan, ps_part part, int32_t n_rows);
/* Of the target. */
size_t ps_plan_step_weight_bytes(const ps_plan *plan, int32_t n_rows);
/* How many of its ops are of this kind. */
int32_t ps_plan_count(const ps_plan *plan, ps_op_kind kind);
/* The experts that routers choose from, over all ops. */
int32_t ps_plan_routed_experts(const ps_plan *plan);
/* Bytes of the cache that one row reads when it sees `n_positions`, windows considered, and of the
 * state that it reads and writes. */
size_t ps_op_cache_bytes(const ps_op *op, int32_t n_positions);
/* Of the target. */
size_t ps_plan_cache_read_bytes(const ps_plan *plan, int32_t n_positions);

#ifdef __cplusplus
}
#endif

#endif
