#include "base/file.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

ps_path ps_path_join(const char *folder, const char *name)
{
    ps_path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", folder, name) >= (int)sizeof path.text)
        memset(path.text + sizeof path.text - NAME_MAX - 2, '.', NAME_MAX + 1);
    return path;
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

ps_status ps_stream_read_text(FILE *stream, const char *name, ps_buffer *text, ps_error *error)
{
    char chunk[16 << 10];
    size_t size;
    do {
        size = fread(chunk, 1, sizeof chunk, stream);
        const size_t mark =
            text->size == 0 && size >= 3 && !memcmp(chunk, "\xEF\xBB\xBF", 3) ? 3 : 0;
        ps_buffer_append(text, chunk + mark, size - mark);
        if (text->failed)
            return PS_FAIL_MEMORY(error);
        if (text->size > PS_TEXT_FILE_MAX_BYTES)
            return PS_FAIL(error, PS_ERROR_FILE, "%s: larger than the limit of %d MiB", name,
                           PS_TEXT_FILE_MAX_BYTES >> 20);
    } while (size == sizeof chunk);
    return ferror(stream) ? PS_FAIL(error, PS_ERROR_FILE, "%s: %s", name, strerror(errno)) : PS_OK;
}

ps_status ps_file_read_text(const char *path, ps_buffer *text, ps_error *error)
{
    FILE *stream = fopen(path, "rbe");
    if (!stream)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path, strerror(errno));
    const ps_status status = ps_stream_read_text(stream, path, text, error);
    fclose(stream);
    return status;
}
