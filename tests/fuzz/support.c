/* Checks and temporary files. */
#include <dirent.h>
#include <unistd.h>

#include "fuzz.h"

void fuzz_fail(const char *file, int line, const char *promise)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, promise);
    abort();
}

ps_error fuzz_last_refusal;

bool fuzz_took(ps_status status, const ps_error *error)
{
    if (status == PS_OK)
        return true;
    REQUIRE(error->code == status);
    REQUIRE(!strchr(error->message, '\n'));
    fuzz_last_refusal = *error;
    return false;
}

bool fuzz_is_utf8(ps_slice text)
{
    return ps_utf8_valid_size(text) == text.size;
}

bool fuzz_has(ps_slice text, const char *word)
{
    return text.size && memmem(text.data, text.size, word, strlen(word));
}

void fuzz_require_json(ps_slice text)
{
    json_object *value = NULL;
    ps_error error;
    REQUIRE(text.size && fuzz_is_utf8(text));
    if (ps_json_parse(text.data, text.size, &value, &error) != PS_OK &&
        !strstr(error.message, "deep")) {
        fprintf(stderr, "%.*s\n", (int)text.size, text.data);
        fuzz_fail(__FILE__, __LINE__, error.message);
    }
    json_object_put(value);
}

static char folder[] = "/tmp/penstock-fuzz-XXXXXX";

static void remove_folder(void)
{
    DIR *listing = opendir(folder);
    REQUIRE(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
    rmdir(folder);
}

const char *fuzz_folder(void)
{
    static bool exists;
    if (!exists)
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    exists = true;
    return folder;
}

ps_path fuzz_write(const char *name, ps_slice content)
{
    const ps_path path = ps_path_join(fuzz_folder(), name);
    unlink(path.text); /* some file systems flush a file that is overwritten */
    if (!content.data)
        return path;
    FILE *file = fopen(path.text, "w");
    REQUIRE(file && fwrite(content.data, 1, content.size, file) == content.size);
    REQUIRE(fclose(file) == 0);
    return path;
}
