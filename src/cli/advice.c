#include "cli/advice.h"

#include <stddef.h>

#include "base/setting.h"

typedef struct {
    const char *typed, *advice;
} advice_row;

static const advice_row commands[] = {
    {"chat", "run"},         {"complete", "generate"}, {"pull", "download"},
    {"ls", "list"},          {"models", "list"},       {"remove", "rm"},
    {"delete", "rm"},        {"show", "inspect"},      {"info", "inspect"},
    {"convert", "quantize"}, {"start", "serve"},       {"version", "--version"},
    {"-V", "--version"},     {"-v", "--version"},      {0},
};

#define OWN_DIALECT "leave it out, since the dialect is found from the chat template"
#define ONLY_TP "only tensor parallelism is supported, with --tp"

/* A test holds these to the tables in docs/migrating.md. */
static const advice_row flags[] = {
    /* vLLM's */
    {"--max-model-len", "use --ctx-size"},
    {"--max-num-seqs", "use --parallel"},
    {"--max-num-batched-tokens", "use --step-tokens"},
    {"--gpu-memory-utilization", "use --device-memory, with a size such as 70GiB"},
    {"--kv-cache-dtype", "for 8 bits use --cache-type-k q8_0 --cache-type-v q8_0"},
    {"--served-model-name", "use --alias"},
    {"--revision", "name the model as OWNER/NAME@REVISION"},
    {"--speculative-config", "use --draft-model or --speculate, and --draft-max"},
    {"--enable-auto-tool-choice", OWN_DIALECT},
    {"--tool-call-parser", OWN_DIALECT},
    {"--reasoning-parser", OWN_DIALECT},
    {"--enable-prefix-caching", "leave it out, since prefixes are cached"},
    {"--dtype", "leave it out, since the checkpoint sets the weights' type"},
    {"--quantization", "leave it out, since the checkpoint sets the weights' type"},
    {"--trust-remote-code", "leave it out, since a model's code never runs"},
    {"--enforce-eager", "use --unfused graphs"},
    {"--pipeline-parallel-size", ONLY_TP},
    {"--data-parallel-size", ONLY_TP},
    {"--enable-lora", "adapters are not supported; merge one into its checkpoint"},
    /* mlxcel's */
    {"--estimate-memory", "leave it out, since every load is checked, unless --force is given"},
    {"--max-batch-size", "use --parallel"},
    {"--prefill-chunk-size", "use --step-tokens"},
    {"--draft-kind", "use --speculate"},
    {"--surgery", "changing a model at load is not supported"},
    {0},
};

static const char *find(const advice_row *row, const char *typed)
{
    while (row->typed && !ps_name_is_same(typed, row->typed))
        row++;
    return row->advice;
}

const char *ps_advice_command(const char *word)
{
    return find(commands, word);
}

const char *ps_advice_flag(const char *label)
{
    return find(flags, label);
}
