/* The list of targets, and libFuzzer's way into them. */
#include "fuzz.h"

static const fuzz_target TARGETS[] = {
    {"json", fuzz_json, 3000},      {"safetensors", fuzz_safetensors, 1000},
    {"gguf", fuzz_gguf, 1000},      {"tokenizer", fuzz_tokenizer, 1000},
    {"trace", fuzz_trace, 500},     {"jinja", fuzz_jinja, 3000},
    {"grammar", fuzz_grammar, 500}, {"schema", fuzz_schema, 1000},
    {"reply", fuzz_reply, 2000},    {"request", fuzz_request, 2000},
};

const fuzz_target *fuzz_find_target(const char *name)
{
    for (size_t i = 0; i < PS_COUNT(TARGETS); i++)
        if (!strcmp(TARGETS[i].name, name))
            return &TARGETS[i];
    fprintf(stderr, "there is no target \"%s\"; the folders in tests/fuzz/seeds name them\n", name);
    exit(2);
}

/* Each part gets an allocation of its own size, so that reading past its end is seen. */
bool fuzz_run(const fuzz_target *target, ps_slice input)
{
    static const char separator[] = "\n===\n";
    ps_slice parts[FUZZ_N_PARTS] = {0};
    for (size_t i = 0, start = 0; i < FUZZ_N_PARTS && start <= input.size; i++) {
        const char *from = input.data + start;
        const char *end = memmem(from, input.size - start, separator, strlen(separator));
        const size_t size = end ? (size_t)(end - from) : input.size - start;
        char *copy = malloc(PS_MAX(size, 1));
        REQUIRE(copy);
        parts[i] = (ps_slice){memcpy(copy, from, size), size};
        start += size + strlen(separator);
    }
    const bool was_taken = target->run(parts);
    for (size_t i = 0; i < FUZZ_N_PARTS; i++)
        free((char *)parts[i].data);
    return was_taken;
}

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const fuzz_target *chosen;

/* The first argument is --TARGET, since libFuzzer passes over flags with two dashes. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *flag = *argc > 1 ? (*argv)[1] : "";
    chosen = fuzz_find_target(flag + strspn(flag, "-"));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_run(chosen, (ps_slice){size ? (const char *)data : "", size});
    return 0;
}
