#include "base/file.h"

#include <errno.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/encoding.h"
#include "base/system.h"

ps_path ps_path_join(const char *folder, const char *name)
{
    ps_path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", folder, name) >= (int)sizeof path.text)
        memset(path.text + sizeof path.text - NAME_MAX - 2, '.', NAME_MAX + 1);
    return path;
}

ps_status ps_path_expand_home(const char *home, const char *text, ps_path *path, ps_error *error)
{
    struct passwd account, *found = NULL;
    char account_text[4096];
    if (text[0] == '~' && (text[1] == '/' || !text[1])) {
        if (!home)
            getpwuid_r(getuid(), &account, account_text, sizeof account_text, &found);
        if (!home && !found)
            return PS_FAIL(error, PS_ERROR_FILE, "%s: there is no home folder; set HOME", text);
        home = found ? found->pw_dir : home;
        text++;
    } else {
        home = "";
    }
    if (snprintf(path->text, sizeof path->text, "%s%s", home, text) >= PATH_MAX / 2)
        return PS_FAIL(error, PS_ERROR_FILE, "%.100s...: the path is too long", path->text);
    return PS_OK;
}

bool ps_path_exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

bool ps_path_is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

/* For the cause in errno. */
static ps_status fail(const char *path, ps_error *error)
{
    return errno == ENOMEM ? PS_FAIL_MEMORY(error)
                           : PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path, strerror(errno));
}

ps_status ps_stream_read_text(FILE *stream, const char *name, ps_buffer *text, ps_error *error)
{
    char chunk[16 << 10];
    size_t size;
    do {
        size = fread(chunk, 1, sizeof chunk, stream);
        ps_buffer_append(text, chunk, size);
        if (text->failed)
            return PS_FAIL_MEMORY(error);
        if (text->size > PS_TEXT_FILE_MAX_BYTES)
            return PS_FAIL(error, PS_ERROR_FILE, "%s: larger than the limit of %d MiB", name,
                           PS_TEXT_FILE_MAX_BYTES >> 20);
    } while (size == sizeof chunk);
    if (ferror(stream))
        return fail(name, error);
    return ps_encoding_to_utf8(name, text, error);
}

/* What a clone made without Git LFS has in place of a large file, such as tokenizer.json. */
static bool is_lfs_pointer(const ps_buffer *text)
{
    enum { MAX_POINTER_BYTES = 200 };
    static const char start[] = "version https://git-lfs.github.com/spec/";
    return text->size <= MAX_POINTER_BYTES && strncmp(text->data, start, strlen(start)) == 0;
}

ps_status ps_file_read_text(const char *path, ps_buffer *text, ps_error *error)
{
    FILE *stream = fopen(path, "rbe");
    if (!stream)
        return fail(path, error);
    const ps_status status = ps_stream_read_text(stream, path, text, error);
    fclose(stream);
    if (status == PS_OK && is_lfs_pointer(text))
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: a Git LFS pointer, not the file itself; run git lfs pull", path);
    return status;
}

ps_status ps_file_read_string(const char *path, ps_buffer *text, ps_error *error)
{
    PS_TRY(ps_file_read_text(path, text, error));
    if (strlen(text->data) < text->size)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: byte %zu is zero, as when a part is in UTF-16; save it as UTF-8", path,
                       strlen(text->data));
    return PS_OK;
}

/* Sets errno when it fails. A draft must be new, and reaches the disk before its name changes. */
static bool write_text(const char *path, const char *text, bool is_draft)
{
    FILE *stream = fopen(path, is_draft ? "wxe" : "we");
    if (!stream)
        return false;
    const bool written = fputs(text, stream) != EOF && fflush(stream) == 0 &&
                         (!is_draft || fsync(fileno(stream)) == 0);
    return fclose(stream) == 0 && written;
}

ps_status ps_file_replace(const char *path, const char *text, ps_error *error)
{
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return write_text(path, text, false) ? PS_OK : fail(path, error);

    ps_path resolved;
    const char *target = realpath(path, resolved.text) ? resolved.text : path;
    char *draft = ps_format("%s.%08" PRIx32, target, (uint32_t)ps_system_random());
    if (!draft)
        return PS_FAIL_MEMORY(error);
    ps_status result = PS_OK;
    if (!write_text(draft, text, true) || rename(draft, target) != 0) {
        result = fail(path, error);
        unlink(draft);
    }
    free(draft);
    return result;
}
