/* After a change, `make docs` rewrites the table in docs/settings.md. */
#include "base/setting_llama.h"

#define ARG(name) "LLAMA_ARG_" name
#define FLAG(spellings, name, kind, setting, ...)                                                  \
    {                                                                                              \
        .flags = spellings, .variable = name, .form = PS_LLAMA_##kind, .shared_with = setting,     \
        .rules = {                                                                                 \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }
#define VALUE(flags, variable, ...) FLAG(flags, variable, VALUE, NULL, __VA_ARGS__)
#define SWITCH(flags, variable, ...) FLAG(flags, variable, SWITCH, NULL, __VA_ARGS__)

#define ANY NULL
#define SETS(values, setting, value)                                                               \
    {                                                                                              \
        PS_LLAMA_SETS, values, setting, value                                                      \
    }
#define SAME(setting) SETS(ANY, setting, NULL)
#define INVERTS(setting)                                                                           \
    {                                                                                              \
        PS_LLAMA_INVERTS, ANY, setting, NULL                                                       \
    }
#define ACCEPTED(values)                                                                           \
    {                                                                                              \
        PS_LLAMA_ACCEPTED, values, NULL, NULL                                                      \
    }
#define IGNORED(notice)                                                                            \
    {                                                                                              \
        PS_LLAMA_IGNORED, ANY, NULL, notice                                                        \
    }
#define REFUSED(values, reason)                                                                    \
    {                                                                                              \
        PS_LLAMA_REFUSED, values, NULL, reason                                                     \
    }
/* Accepts the values that mean what Penstock does anyway, and refuses the others. */
#define ONLY(values, reason) ACCEPTED(values), REFUSED(ANY, reason)

#define CACHE_TYPE(flags, variable, setting)                                                       \
    FLAG(flags, variable, VALUE, setting, SETS("bf16", setting, "f16"),                            \
         REFUSED("f32|q4_?|q5_?|iq4_nl", "the KV cache's type is one of f16, q8_0"),               \
         SAME(setting))

#define EVERY_LAYER "9999"
#define ONE_GPU                                                                                    \
    "the model runs on one GPU, or with --tp on several, which CUDA_VISIBLE_DEVICES chooses"
#define OWN_CACHE "all requests share one prefix cache, which --cache-tokens sizes"
#define OWN_LOADING "Penstock chooses how to hold the weights"
#define OWN_THREADS "--threads sets the threads that compute"
#define NO_SHIFT "a reply ends when the context is full"
#define OWN_ROPE "this comes from the model's config.json"
#define OWN_LOG "the server has one log, on standard error"

const ps_llama_flag ps_llama_table[] = {
    /* The model */
    VALUE("-m, --model", ARG("MODEL"), SAME("model")),
    VALUE("-hf, -hfr, --hf-repo", ARG("HF_REPO"), SAME("model")),
    VALUE("-hff, --hf-file", ARG("HF_FILE"),
          REFUSED(ANY, "name the file as in -hf OWNER/NAME:QUANT")),
    VALUE("-mu, --model-url", ARG("MODEL_URL"),
          REFUSED(ANY, "download the file, and give it with -m")),
    VALUE("-hft, --hf-token", NULL, SAME("hub-token")),
    SWITCH("--offline", ARG("OFFLINE"), SAME("hub-offline")),
    VALUE("-a, --alias", ARG("ALIAS"), SAME("alias")),
    VALUE("--models-dir", ARG("MODELS_DIR"), REFUSED(ANY, "a server has one model")),
    VALUE("--lora, --lora-scaled, --control-vector", NULL,
          REFUSED(ANY, "merge the adapter into the checkpoint")),
    VALUE("--override-kv", NULL, REFUSED(ANY, "change the model's config.json instead")),
    VALUE("--rope-scaling", ARG("ROPE_SCALING_TYPE"), SAME("rope-scaling")),
    VALUE("--rope-scale", ARG("ROPE_SCALE"), SAME("rope-scale")),
    VALUE("--rope-freq-base", ARG("ROPE_FREQ_BASE"), ONLY("0|0.0", OWN_ROPE)),
    FLAG("--rope-freq-scale", ARG("ROPE_FREQ_SCALE"), VALUE, "rope-scale", ACCEPTED("0|0.0"),
         INVERTS("rope-scale")),
    VALUE("--yarn-orig-ctx", ARG("YARN_ORIG_CTX"), ONLY("0", OWN_ROPE)),

    /* The network */
    VALUE("--host", ARG("HOST"), SAME("host")),
    VALUE("--port", ARG("PORT"), SAME("port")),
    VALUE("--api-prefix", ARG("API_PREFIX"), SAME("api-prefix")),
    VALUE("--api-key", "LLAMA_API_KEY", SAME("api-key")),
    VALUE("--api-key-file", ARG("API_KEY_FILE"), SAME("api-key-file")),
    VALUE("--ssl-key-file", ARG("SSL_KEY_FILE"), SAME("ssl-key-file")),
    VALUE("--ssl-cert-file", ARG("SSL_CERT_FILE"), SAME("ssl-cert-file")),
    VALUE("-to, --timeout", ARG("TIMEOUT"), SAME("idle-timeout")),
    VALUE("--threads-http", ARG("THREADS_HTTP"), IGNORED("one thread serves all connections")),

    /* Capacity */
    VALUE("-c, --ctx-size", ARG("CTX_SIZE"), SAME("ctx-size")),
    VALUE("-np, --parallel", ARG("N_PARALLEL"), SETS("-1|auto", "parallel", "0"), SAME("parallel")),
    VALUE("-n, --predict, --n-predict", ARG("N_PREDICT"), SETS("-2", "max-tokens", "-1"),
          SAME("max-tokens")),
    VALUE("-b, --batch-size", ARG("BATCH"), IGNORED("-ub sets the tokens in a step")),
    VALUE("-ub, --ubatch-size", ARG("UBATCH"), SAME("step-tokens")),
    VALUE("-t, --threads", ARG("THREADS"), SETS("-1", "threads", "0"), SAME("threads")),
    VALUE("-tb, --threads-batch, --prio, --poll", NULL, IGNORED(OWN_THREADS)),
    VALUE("--numa", ARG("NUMA"), IGNORED("use numactl")),
    SWITCH("-cb, --cont-batching, -nocb, --no-cont-batching", ARG("CONT_BATCHING"), ACCEPTED("on"),
           IGNORED("batching is always continuous, and changes no token")),

    /* The device */
    FLAG("-ngl, --gpu-layers, --n-gpu-layers", ARG("N_GPU_LAYERS"), VALUE, "gpu-layers",
         SETS("auto", "gpu-layers", "-1"), SETS("all|-2", "gpu-layers", EVERY_LAYER),
         SAME("gpu-layers")),
    VALUE("-dev, --device", ARG("DEVICE"), SETS("none", "device", "cpu"),
          SETS("CUDA0", "device", "cuda"), REFUSED("CUDA?*", ONE_GPU), SAME("device")),
    VALUE("-sm, --split-mode", ARG("SPLIT_MODE"), ACCEPTED("none"), IGNORED(ONE_GPU)),
    VALUE("-ts, --tensor-split", ARG("TENSOR_SPLIT"), REFUSED(ANY, ONE_GPU)),
    VALUE("-mg, --main-gpu", ARG("MAIN_GPU"), ONLY("0", ONE_GPU)),
    FLAG("-ncmoe, --n-cpu-moe", ARG("N_CPU_MOE"), VALUE, "n-cpu-moe", SAME("n-cpu-moe")),
    FLAG("-cmoe, --cpu-moe", ARG("CPU_MOE"), SWITCH, "n-cpu-moe",
         SETS("on", "n-cpu-moe", EVERY_LAYER), ACCEPTED(ANY)),
    VALUE("-ot, --override-tensor", ARG("OVERRIDE_TENSOR"),
          REFUSED(ANY, "--n-cpu-moe and -ngl choose what runs on the CPU")),
    SWITCH("-nkvo, --no-kv-offload", NULL,
           REFUSED(ANY, "a layer's cache is on the device that runs the layer")),
    VALUE("-fit, --fit", ARG("FIT"), IGNORED("sizes that aren't given always fit the memory")),
    FLAG("-fa, --flash-attn", ARG("FLASH_ATTN"), SWITCH_OR_AUTO, NULL,
         IGNORED("there is one kind of attention, which stores no scores")),
    SWITCH("--mlock", ARG("MLOCK"), IGNORED(OWN_LOADING)),
    SWITCH("--mmap, --no-mmap", ARG("MMAP"), IGNORED(OWN_LOADING)),
    SWITCH("--warmup, --no-warmup", NULL, IGNORED("there is no warm-up run")),

    /* The cache */
    CACHE_TYPE("-ctk, --cache-type-k", ARG("CACHE_TYPE_K"), "cache-type-k"),
    CACHE_TYPE("-ctv, --cache-type-v", ARG("CACHE_TYPE_V"), "cache-type-v"),
    SWITCH("-kvu, --kv-unified, -no-kvu, --no-kv-unified", ARG("KV_UNIFIED"), ACCEPTED("on"),
           IGNORED(OWN_CACHE)),
    VALUE("-cram, --cache-ram", ARG("CACHE_RAM"), IGNORED(OWN_CACHE)),
    VALUE("--cache-reuse", ARG("CACHE_REUSE"), IGNORED(OWN_CACHE)),
    VALUE("-dt, --defrag-thold", ARG("DEFRAG_THOLD"), IGNORED(OWN_CACHE)),
    VALUE("-sps, --slot-prompt-similarity", NULL, IGNORED(OWN_CACHE)),
    VALUE("-ctxcp, --ctx-checkpoints", ARG("CTX_CHECKPOINTS"),
          IGNORED("--state-cache-mib sizes the snapshots of a hybrid's state")),
    SWITCH("--swa-full", ARG("SWA_FULL"), SAME("swa-full")),
    VALUE("--slot-save-path", NULL, REFUSED(ANY, "the cache can't be saved")),
    SWITCH("--context-shift, --no-context-shift", ARG("CONTEXT_SHIFT"), ONLY("off", NO_SHIFT)),
    VALUE("--keep", NULL, IGNORED(NO_SHIFT)),

    /* Chat */
    SWITCH("--jinja, --no-jinja", ARG("JINJA"), ONLY("on", "templates are always Jinja")),
    VALUE("--chat-template", ARG("CHAT_TEMPLATE"), SETS("*{*", "chat-template", NULL),
          REFUSED(ANY, "no template is built in; give its Jinja source, or --chat-template-file")),
    VALUE("--chat-template-file", ARG("CHAT_TEMPLATE_FILE"), SAME("chat-template-file")),
    VALUE("--chat-template-kwargs", ARG("CHAT_TEMPLATE_KWARGS"), SAME("chat-template-kwargs")),
    VALUE("-rea, --reasoning", ARG("REASONING"), SAME("reasoning")),
    VALUE("--reasoning-format", ARG("THINK"),
          REFUSED("deepseek-legacy", "reasoning is either in the answer or apart from it"),
          SAME("reasoning-format")),
    VALUE("--reasoning-budget", ARG("THINK_BUDGET"), SAME("reasoning-budget")),

    /* Routes and the log */
    SWITCH("--metrics", ARG("ENDPOINT_METRICS"), ACCEPTED("on"), IGNORED("/metrics is always on")),
    SWITCH("--slots, --no-slots", ARG("ENDPOINT_SLOTS"), SETS("on", "no-slots", "off"),
           SETS(ANY, "no-slots", "on")),
    SWITCH("--webui, --no-webui", ARG("WEBUI"), SETS("on", "no-webui", "off"),
           SETS(ANY, "no-webui", "on")),
    SWITCH("--props", ARG("ENDPOINT_PROPS"), IGNORED("/props can only be read")),
    VALUE("--path", ARG("STATIC_PATH"), REFUSED(ANY, "the server serves no files")),
    SWITCH("--embedding, --embeddings", ARG("EMBEDDINGS"), SAME("embeddings")),
    SWITCH("--rerank, --reranking", ARG("RERANKING"), SETS("on", "pooling", "rank"), ACCEPTED(ANY)),
    VALUE("--pooling", ARG("POOLING"), SAME("pooling")),
    VALUE("-mm, --mmproj", ARG("MMPROJ"), REFUSED(ANY, "the server takes only text")),
    SWITCH("--no-mmproj", NULL, ACCEPTED(ANY)),
    SWITCH("-v, --verbose, --log-disable, --log-prefix, --log-timestamps", NULL, IGNORED(OWN_LOG)),
    VALUE("-lv, --verbosity, --log-verbosity, --log-file", NULL, IGNORED(OWN_LOG)),

    /* Sampling, where the flags aren't Penstock's own, and drafts */
    VALUE("-s, --seed", NULL, SAME("seed")),
    VALUE("--top-k", ARG("TOP_K"), SAME("top-k")),
    VALUE("--samplers, --sampler-seq, --sampling-seq", NULL,
          REFUSED(ANY, "the sampler's stages have a fixed order")),
    VALUE("--mirostat", NULL, ONLY("0", "the sampler has no Mirostat")),
    VALUE("--dynatemp-range", NULL, ONLY("0|0.0", "the sampler has no dynamic temperature")),
    VALUE("--grammar, --grammar-file, -j, --json-schema", NULL,
          REFUSED(ANY, "give the constraint in each request")),
    VALUE("-md, --model-draft, --spec-draft-model, -hfd, --hf-repo-draft", ARG("SPEC_DRAFT_MODEL"),
          SAME("draft-model")),
    VALUE(
        "--spec-type", ARG("SPEC_TYPE"), SETS("none", "speculate", "off"),
        SETS("draft-simple", "speculate", "draft"), SETS("draft-mtp", "speculate", "mtp"),
        SETS("ngram-*", "speculate", "lookup"),
        REFUSED(ANY,
                "the drafters are an MTP layer, a smaller model and n-gram lookup, one at a time")),
    VALUE("--spec-draft-n-max, --draft", ARG("SPEC_DRAFT_N_MAX"),
          SETS("0|1|2|3|4|5|6|7", "draft-max", NULL), IGNORED("a step has at most 7 drafts")),
    VALUE("--spec-draft-n-min, --spec-draft-p-min, --draft-p-min", ARG("SPEC_DRAFT_N_MIN"),
          IGNORED("the number of drafts follows their measured acceptance")),
    VALUE("-ngld, --spec-draft-ngl, --gpu-layers-draft", ARG("N_GPU_LAYERS_DRAFT"),
          IGNORED("a draft model is placed with the model")),
    {0},
};
