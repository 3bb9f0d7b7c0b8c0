/* The settings table: flags, variables, --help and docs/settings.md all come from it. */
#ifndef PS_BASE_SETTINGS_H
#define PS_BASE_SETTINGS_H

#include "base/memory.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    PS_DEVICE_AUTO,
    PS_DEVICE_CPU,
    PS_DEVICE_CUDA,
    PS_DEVICE_HIP,
    PS_DEVICE_REF
} ps_device;
/* "portable" is AVX-free C on a CPU, and on a GPU what an sm_80 card with 99 KB would run. */
typedef enum {
    PS_KERNELS_BEST,
    PS_KERNELS_AVX2,
    PS_KERNELS_PORTABLE,
    PS_KERNELS_DOTPROD,
    PS_KERNELS_NEON
} ps_kernels;

/* The units that `unfused` may name, in the order of its choices. */
typedef enum {
    PS_UNFUSED_SSM = 1,
    PS_UNFUSED_MOE = 2,
    PS_UNFUSED_NORM_ROPE = 4,
    PS_UNFUSED_GRAPHS = 8,
} ps_unfused;

/* "auto" is a draft model if one is given, else a checkpoint's MTP layer, else off. */
typedef enum {
    PS_SPECULATE_AUTO,
    PS_SPECULATE_MTP,
    PS_SPECULATE_DRAFT,
    PS_SPECULATE_LOOKUP,
    PS_SPECULATE_OFF,
} ps_speculate;

/* What the KV cache holds of keys, or of values. */
typedef enum { PS_CACHE_F16, PS_CACHE_Q8 } ps_cache_type;

/* "auto" is the config's own. */
typedef enum {
    PS_ROPE_SCALING_AUTO,
    PS_ROPE_SCALING_NONE,
    PS_ROPE_SCALING_LINEAR,
    PS_ROPE_SCALING_YARN,
} ps_rope_scaling;

/* "none" leaves reasoning and its tags in the answer's text. The others part it from the answer. */
typedef enum {
    PS_REASONING_FORMAT_AUTO,
    PS_REASONING_FORMAT_NONE,
    PS_REASONING_FORMAT_DEEPSEEK,
} ps_reasoning_format;

/* "auto" is the checkpoint's own. With "none" a model generates, and with "rank" it scores. */
#define PS_POOL_WORDS "auto, none, mean, cls, last, rank"
typedef enum {
    PS_POOL_AUTO,
    PS_POOL_NONE,
    PS_POOL_MEAN,
    PS_POOL_CLS,
    PS_POOL_LAST,
    PS_POOL_RANK,
} ps_pooling_choice;

/* Zeroed, it leaves the model as its checkpoint has it. */
typedef struct {
    int choice;     /* ps_pooling_choice */
    bool must_pool; /* even a model that was made to generate */
} ps_pooling_wish;

enum { PS_SETTING_LIST_MAX = 16 };

typedef struct {
    int32_t count;
    int32_t values[PS_SETTING_LIST_MAX];
} ps_integer_list;

/* For a setting whose default comes from somewhere else, such as the model's files. */
typedef struct {
    bool is_set;
    int64_t value;
} ps_optional_integer;

typedef struct {
    bool is_set;
    double value;
} ps_optional_real;

/* The values of a flag that may be repeated, last first. NULL when there are none. */
typedef struct ps_text_list {
    const char *text;
    const struct ps_text_list *earlier;
} ps_text_list;

/* A flag's two values. */
typedef struct {
    const char *first, *second;
} ps_text_pair;

typedef struct ps_bias_list {
    ps_logit_bias bias;
    const struct ps_bias_list *earlier;
} ps_bias_list;

/* Called as a file downloads, and once with `ended` set when the transfer stops for any reason. */
typedef struct {
    const char *name;
    uint64_t done_bytes, total_bytes;
    bool ended;
} ps_progress;

typedef void ps_progress_fn(void *user, const ps_progress *progress);

typedef enum { PS_SOURCE_DEFAULT, PS_SOURCE_VARIABLE, PS_SOURCE_FLAG } ps_setting_source;

typedef struct {
    ps_setting_source source;
    const char *text; /* the default, if it has a value, or the variable's name */
} ps_setting_origin;

enum { PS_SETTING_ROWS_MAX = 160 };

/* Integers are int64_t, choices are int, and text that is not set is NULL. A copy by assignment
 * borrows the text of its original. */
struct ps_settings {
    /* The model: a folder or hub name, or a config.json whose shape gets random weights. */
    const char *model;
    const char *config;
    int64_t bits; /* 16: not quantised */
    int64_t group_size;
    int rope_scaling; /* ps_rope_scaling */
    ps_optional_real rope_scale;
    ps_pooling_wish pooling;

    /* The engine */
    int device;           /* ps_device */
    int kernels;          /* ps_kernels */
    unsigned unfused;     /* a set of ps_unfused */
    int64_t threads;      /* 0: one for each physical core that the process may use */
    int64_t ctx_size;     /* 0: the model's, or as much of it as fits in memory */
    int64_t parallel;     /* sequences that run at once; 0: 64, or as many as fit */
    int64_t cache_tokens; /* 0: ctx_size for each of them, or as much as fits */
    int64_t step_tokens;  /* the scheduler's budget of rows for a step; 0: the back end's choice */
    bool is_serving;      /* the server sets it, for sizes that suit many clients */
    const char *tuning_dir;
    ps_optional_integer state_cache_mib; /* for snapshots; not set: to suit the free memory */

    /* Tensor parallelism */
    int64_t n_ranks;
    const char *mpirun, *mpi_library;
    ps_optional_real rank_seconds; /* of silence, after which a rank is lost; 0: never */
    struct ps_world *world;        /* the ranks, once the program has joined them; else NULL */
    int32_t local_rank;            /* this process's place among the ranks on its machine */

    /* The self-test */
    bool no_selftest, quick_checks;
    const char *only_checks; /* the start of their names */
    ps_optional_real check_seconds;
    /* Unless it is NULL, a GPU that has just been opened is used only if this succeeds. */
    ps_status (*vet_gpu)(const ps_settings *settings, const char *identity, ps_error *error);

    /* Memory */
    int key_type, value_type;    /* ps_cache_type */
    int64_t gpu_layers;          /* the model's last so many; -1: as many as fit */
    int64_t cpu_expert_layers;   /* the first so many keep their experts in RAM; -1: as must */
    int64_t device_bytes;        /* the most to use; 0: all that is free */
    int64_t dequant_cache_bytes; /* the most; 0: none */
    ps_optional_real activation_factor, headroom_factor;
    bool swa_full, force;

    /* Speculation */
    int speculate; /* ps_speculate */
    const char *draft_model;
    int64_t draft_min, draft_max;
    int64_t indexer_native_rows; /* of a span, that an indexer scores together; 0 is all */

    /* A request's defaults */
    int64_t max_tokens; /* negative: until the context is full */
    const ps_bias_list *logit_biases;
    ps_optional_real repeat_penalty, frequency_penalty, presence_penalty;
    ps_optional_real dry_multiplier, dry_base;
    ps_optional_integer repeat_last_n, dry_allowed_length, dry_penalty_last_n;
    const ps_text_list *dry_breakers;
    ps_optional_real top_n_sigma, typical_p, top_p, min_p, xtc_probability, xtc_threshold;
    ps_optional_real temperature;
    ps_optional_integer top_k, seed; /* the seed is a uint64_t's bits */
    int64_t top_logprobs;
    bool temperature_first, prompt_logprobs, ignore_eos, sampling_rejection;

    /* Embedding and reranking */
    int truncate; /* ps_switch */
    const ps_text_list *texts, *documents;
    const char *query, *prompt_name;
    int64_t dimensions, top_n; /* 0: all */
    bool no_normalize;

    /* The command line alone */
    const char *prompt, *prompt_file, *system_prompt, *output;
    int64_t bench_prompt_tokens, bench_decode_tokens, bench_depth, bench_repeats;
    ps_integer_list bench_batch;
    ps_text_pair bench_sides; /* flags, as in a shell */
    ps_optional_real bench_acceptance;
    bool bench_synthetic;
    ps_integer_list bench_next_n;
    int64_t idle_retries;
    bool raw, json, no_trace;
    const char *const *operands; /* the arguments that are no flags, for a command of two words */
    int32_t n_operands;
    ps_optional_real tune_seconds;
    const char *csv;

    /* The server's model. Texts are NULL when not given. */
    const char *alias;
    const char *chat_template, *chat_template_file; /* Jinja source, or a file of it */
    const char *chat_template_kwargs;               /* JSON */
    int reasoning;                                  /* ps_switch */
    int reasoning_format;                           /* ps_reasoning_format */
    int64_t reasoning_budget;                       /* negative: none */

    /* The server's HTTP side. Lists are separated by commas. */
    const char *host, *api_prefix;
    int64_t port;
    const ps_text_list *api_keys;
    const char *api_key_file, *ssl_key_file, *ssl_cert_file;
    const char *allowed_origins, *allowed_hosts;
    bool no_webui, no_slots;
    int64_t max_queue, max_connections, max_body_mib, body_memory_mib;
    ps_optional_real queue_seconds, idle_seconds, drain_seconds, step_seconds, keep_alive_seconds;

    /* The model hub */
    const char *hub_endpoint, *hub_cache, *hub_home, *hub_token, *hub_token_path;
    bool hub_offline;
    int64_t hub_timeout_seconds;
    const char *user_home, *user_cache; /* HOME and XDG_CACHE_HOME */

    ps_setting_origin origins[PS_SETTING_ROWS_MAX]; /* by the table's rows */
    ps_log_fn *log;
    void *log_user;
    ps_progress_fn *progress;
    void *progress_user;
    ps_arena *text; /* holds what ps_settings_set has copied */
};

/* Passes one line to the settings' log, if it has one. */
void ps_log(const ps_settings *settings, const char *format, ...) PS_PRINTF(2);

#ifdef __cplusplus
}
#endif

#endif
