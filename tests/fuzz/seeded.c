/* Runs a target without libFuzzer, the same way each time.
 *
 *     fuzz TARGET          its seeds, the inputs that once failed, and mutants of the seeds
 *     fuzz TARGET FILE...  only these */
#include <glob.h>

#include "fuzz.h"

enum { MAX_EDITS = 3, MAX_SPAN_BYTES = 24 };

typedef struct {
    ps_slice *items;
    size_t count, capacity;
} texts;

static ps_arena memory;
static uint64_t random_state = 1;

static size_t random_below(size_t limit)
{
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (size_t)(random_state >> 33) % limit;
}

static void add(texts *list, ps_buffer *text)
{
    const char *copy = ps_arena_copy(&memory, text->size ? text->data : "", text->size);
    REQUIRE(copy &&
            ps_array_reserve(&list->items, &list->capacity, list->count + 1, sizeof *list->items));
    list->items[list->count++] = (ps_slice){copy, text->size};
    ps_buffer_free(text);
}

static void add_file(texts *list, const char *path)
{
    FILE *file = fopen(path, "r");
    if (!file)
        fuzz_fail(path, 0, "it can't be read");
    ps_buffer text = {0};
    for (int byte; (byte = getc(file)) != EOF;)
        ps_buffer_append(&text, &(char){(char)byte}, 1);
    fclose(file);
    add(list, &text);
}

/* Runs each file of tests/fuzz/KIND/TARGET, and keeps it. */
static void replay(const fuzz_target *target, const char *kind, bool must_be_taken, texts *list)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/%s/%s/*", FUZZ_FOLDER, kind, target->name);
    glob_t paths = {0};
    glob(pattern, 0, NULL, &paths);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        fprintf(stderr, "%s\n", paths.gl_pathv[i]);
        add_file(list, paths.gl_pathv[i]);
        if (!fuzz_run(target, list->items[list->count - 1]) && must_be_taken)
            fuzz_fail("a seed must be valid input", 0, fuzz_last_refusal.message);
    }
    globfree(&paths);
}

/* libFuzzer's format: a quoted word on each line, with \\, \" and \xNN. */
static void read_dictionary(const fuzz_target *target, texts *words)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/dictionaries/%s.dict", FUZZ_FOLDER, target->name);
    ps_buffer file = {0};
    ps_error error;
    REQUIRE_OK(ps_file_read_text(path, &file, &error));
    for (const char *at = file.data; (at = strchr(at, '"')); at++) {
        ps_buffer word = {0};
        for (at++; *at != '"'; at++) {
            REQUIRE(*at && *at != '\n');
            const bool is_escaped = *at == '\\';
            at += is_escaped;
            char byte = *at;
            if (is_escaped && byte == 'x') {
                byte = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
                at += 2;
            }
            ps_buffer_append(&word, &byte, 1);
        }
        add(words, &word);
    }
    ps_buffer_free(&file);
}

/* Puts nothing, a byte, a word or a piece of a seed in the place of as many bytes, or of a few. */
static void edit(ps_buffer *input, const texts *seeds, const texts *words)
{
    const char byte = (char)random_below(256);
    const ps_slice seed = seeds->items[random_below(seeds->count)];
    const size_t from = random_below(seed.size + 1), span = random_below(MAX_SPAN_BYTES);
    const ps_slice word = words->items[random_below(words->count)];
    const ps_slice choices[] = {
        {"", 0}, {&byte, 1}, word, word, ps_slice_cut(seed, from, PS_MIN(from + span, seed.size))};
    const ps_slice added = choices[random_below(PS_COUNT(choices))];
    const size_t sizes[] = {0, added.size, random_below(MAX_SPAN_BYTES)};
    const size_t n_removed = sizes[random_below(PS_COUNT(sizes))];
    const ps_slice old = ps_slice_of_buffer(input);
    const size_t start = random_below(old.size + 1);
    ps_buffer edited = {0};
    ps_slice_append(&edited, ps_slice_cut(old, 0, start));
    ps_slice_append(&edited, added);
    ps_slice_append(&edited, ps_slice_cut(old, PS_MIN(start + n_removed, old.size), old.size));
    ps_buffer_free(input);
    *input = edited;
}

static void run_mutants(const fuzz_target *target, const texts *seeds)
{
    texts words = {0};
    read_dictionary(target, &words);
    REQUIRE(seeds->count > 0 && words.count > 0);
    fprintf(stderr, "A mutant that fails stays in %s/mutant\n", fuzz_folder());
    int n_taken = 0;
    for (int i = 0; i < target->n_mutants; i++) {
        ps_buffer input = {0};
        ps_slice_append(&input, seeds->items[(size_t)i % seeds->count]);
        for (size_t n_left = 1 + random_below(MAX_EDITS); n_left > 0; n_left--)
            edit(&input, seeds, &words);
        fuzz_write("mutant", ps_slice_of_buffer(&input));
        n_taken += fuzz_run(target, ps_slice_of_buffer(&input));
        ps_buffer_free(&input);
    }
    fprintf(stderr, "%d of %d mutants were valid input\n", n_taken, target->n_mutants);
    REQUIRE(n_taken > 0 && n_taken < target->n_mutants);
    free(words.items);
}

int main(int argc, char **argv)
{
    const fuzz_target *target = fuzz_find_target(argc > 1 ? argv[1] : "");
    texts inputs = {0};
    for (int i = 2; i < argc; i++) {
        add_file(&inputs, argv[i]);
        fuzz_run(target, inputs.items[inputs.count - 1]);
    }
    if (argc == 2) {
        replay(target, "failures", /*must_be_taken=*/false, &inputs);
        inputs.count = 0;
        replay(target, "seeds", /*must_be_taken=*/true, &inputs);
        run_mutants(target, &inputs);
    }
    free(inputs.items);
    ps_arena_free(&memory);
    return 0;
}
