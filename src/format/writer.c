#include "format/writer.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json_edit.h"
#include "base/system.h"

static const char STAGING[] = ".penstock-partial", WEIGHTS[] = "model.safetensors",
                  CONFIG[] = "config.json";
/* In the staging folder, names with a dot in front are the writer's own. The config has one, so
 * that this folder never loads, and each file that is moved out leaves an empty receipt. */
static const char STAGED_CONFIG[] = ".config", RECEIPT_PREFIX[] = ".moved-";

struct ps_writer {
    const char *folder;
    ps_path staging;
    DIR *listing; /* of the folder; holds the lock */
    bool made_folder, owns_folder, committed;
    int weights;
};

static ps_status fail(const ps_writer *writer, const char *name, ps_error *error)
{
    return PS_FAIL(error, PS_ERROR_FILE, "%s/%s: %s", writer->folder, name, strerror(errno));
}

/* The next name in a folder but for `skipped` and the dots, or NULL. */
static const char *next_name(DIR *listing, const char *skipped)
{
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            strcmp(entry->d_name, skipped) != 0)
            return entry->d_name;
    return NULL;
}

/* Never follows a link, so that no other folder's files are taken for the writer's. */
static DIR *open_folder(int parent, const char *name)
{
    const int file = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *listing = file < 0 ? NULL : fdopendir(file);
    if (file >= 0 && !listing)
        close(file);
    return listing;
}

static ps_path receipt_name(const char *name)
{
    ps_path receipt;
    snprintf(receipt.text, sizeof receipt.text, "%s%s", RECEIPT_PREFIX, name);
    return receipt;
}

/* True of a file in the folder that a writer moved there, without getting as far as the config. */
static bool is_left_over(const ps_writer *writer, const char *name)
{
    return ps_path_exists(ps_path_join(writer->staging.text, STAGED_CONFIG).text) &&
           ps_path_exists(ps_path_join(writer->staging.text, receipt_name(name).text).text);
}

/* A file, or a folder of files. */
static void remove_entry(DIR *parent, const char *name)
{
    DIR *listing = open_folder(dirfd(parent), name);
    for (const char *file; listing && (file = next_name(listing, ""));)
        unlinkat(dirfd(listing), file, 0);
    unlinkat(dirfd(parent), name, listing ? AT_REMOVEDIR : 0);
    if (listing)
        closedir(listing);
}

static void remove_unfinished(const ps_writer *writer)
{
    DIR *listing = open_folder(AT_FDCWD, writer->staging.text);
    if (!listing)
        return;
    /* Before their receipts, since this process may be killed too. */
    rewinddir(writer->listing);
    for (const char *name; (name = next_name(writer->listing, STAGING));)
        if (is_left_over(writer, name))
            remove_entry(writer->listing, name);
    for (const char *name; (name = next_name(listing, ""));)
        remove_entry(listing, name);
    closedir(listing);
    rmdir(writer->staging.text);
}

static ps_status take_folder(ps_writer *writer, ps_error *error)
{
    writer->made_folder = mkdir(writer->folder, 0777) == 0;
    if (!writer->made_folder && errno == ENOENT)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: the folder that should hold it doesn't exist",
                       writer->folder);
    if (writer->made_folder || errno == EEXIST)
        writer->listing = opendir(writer->folder);
    if (!writer->listing)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", writer->folder, strerror(errno));
    if (flock(dirfd(writer->listing), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: another process is writing this folder",
                       writer->folder);
    for (const char *name; (name = next_name(writer->listing, STAGING));)
        if (!is_left_over(writer, name))
            return PS_FAIL(error, PS_ERROR_FILE, "%s: the folder is not empty; name a new one",
                           writer->folder);
    writer->owns_folder = true;
    remove_unfinished(writer);
    return mkdir(writer->staging.text, 0777) == 0 ? PS_OK : fail(writer, STAGING, error);
}

ps_status ps_writer_create(const char *folder, ps_writer **writer, ps_error *error)
{
    *writer = NULL;
    ps_writer *made = malloc(sizeof *made);
    if (!made)
        return PS_FAIL_MEMORY(error);
    *made = (ps_writer){folder, ps_path_join(folder, STAGING), .weights = -1};
    const ps_status status = take_folder(made, error);
    if (status == PS_OK)
        *writer = made;
    else
        ps_writer_destroy(made);
    return status;
}

void ps_writer_destroy(ps_writer *writer)
{
    if (!writer)
        return;
    if (writer->weights >= 0)
        close(writer->weights);
    if (writer->owns_folder)
        remove_unfinished(writer);
    if (writer->owns_folder && writer->made_folder && !writer->committed)
        rmdir(writer->folder);
    if (writer->listing)
        closedir(writer->listing);
    free(writer);
}

/* ---- Files. These helpers leave the cause of a failure in errno. ---- */

static int create_file(const ps_writer *writer, const char *name)
{
    const ps_path path = ps_path_join(writer->staging.text, name);
    return open(path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

static bool write_at(int file, uint64_t offset, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        const ssize_t count =
            pwrite(file, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR)
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

/* Syncs and closes a file whose writes have `succeeded` or not. */
static ps_status finish_file(const ps_writer *writer, const char *name, int file, bool succeeded,
                             ps_error *error)
{
    const ps_status status = succeeded && fsync(file) == 0 ? PS_OK : fail(writer, name, error);
    if (file >= 0)
        close(file);
    return status;
}

ps_status ps_writer_copy(ps_writer *writer, const char *folder, const char *name, ps_error *error)
{
    const ps_path path = ps_path_join(folder, name);
    if (!ps_path_exists(path.text))
        return PS_OK;
    FILE *source = fopen(path.text, "rbe");
    if (!source)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path.text, strerror(errno));
    const int file = create_file(writer, name);
    bool ok = file >= 0;
    char chunk[16 << 10];
    for (size_t size, done = 0; ok && (size = fread(chunk, 1, sizeof chunk, source)); done += size)
        ok = write_at(file, done, chunk, size);
    ps_status status = PS_OK;
    if (ferror(source))
        status = PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path.text, strerror(errno));
    if (finish_file(writer, name, file, ok, error) != PS_OK)
        status = error->code;
    fclose(source);
    return status;
}

ps_status ps_writer_copy_folder(ps_writer *writer, const char *folder, const char *name,
                                ps_error *error)
{
    const ps_path path = ps_path_join(folder, name);
    if (!ps_path_is_folder(path.text))
        return PS_OK;
    if (mkdir(ps_path_join(writer->staging.text, name).text, 0777) != 0)
        return fail(writer, name, error);
    DIR *listing = opendir(path.text);
    if (!listing)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path.text, strerror(errno));
    ps_status status = PS_OK;
    for (const char *file; status == PS_OK && (file = next_name(listing, ""));)
        if (!ps_path_is_folder(ps_path_join(path.text, file).text))
            status = ps_writer_copy(writer, folder, ps_path_join(name, file).text, error);
    closedir(listing);
    return status;
}

/* ---- The weights ---- */

/* Appends the tensors whose elements have `element_bytes` to the header and, from `*end`, the data.
 * Names come from a family's own strings, so they need no escapes. */
static void place_tensors(ps_tensor *tensors, size_t count, uint64_t element_bytes,
                          ps_buffer *header, uint64_t *end)
{
    for (ps_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (ps_dtype_bytes(tensor->dtype) != element_bytes)
            continue;
        ps_buffer_printf(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", tensor->name,
                         tensor->dtype);
        tensor->size = element_bytes;
        for (int32_t i = 0; i < tensor->rank; i++) {
            ps_buffer_printf(header, "%s%" PRId64, i ? "," : "", tensor->shape[i]);
            tensor->size *= (uint64_t)tensor->shape[i];
        }
        tensor->offset = *end;
        *end += tensor->size;
        ps_buffer_printf(header, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", tensor->offset,
                         *end);
    }
}

static ps_status start_weights(ps_writer *writer, const ps_buffer *header, uint64_t data_bytes,
                               ps_error *error)
{
    const uint64_t size = header->size;
    writer->weights = create_file(writer, WEIGHTS);
    if (writer->weights < 0 || !write_at(writer->weights, 0, &size, sizeof size) ||
        !write_at(writer->weights, sizeof size, header->data, size))
        return fail(writer, WEIGHTS, error);
    /* A disk that is too small shows now rather than after minutes of work. */
    errno = ps_system_reserve_file(writer->weights, sizeof size + size + data_bytes);
    return errno == ENOSPC || errno == EFBIG || errno == EDQUOT ? fail(writer, WEIGHTS, error)
                                                                : PS_OK;
}

ps_status ps_writer_declare(ps_writer *writer, ps_tensor *tensors, size_t count, ps_error *error)
{
    ps_buffer header = {0};
    uint64_t data_bytes = 0;
    ps_buffer_printf(&header, "{\"__metadata__\":{\"format\":\"mlx\",\"%s\":\"%s\"}",
                     PS_FORMAT_VERSION_KEY, PS_FORMAT_VERSION);
    /* Wider types first, after a padded header: readers that map the file need aligned tensors. */
    place_tensors(tensors, count, 4, &header, &data_bytes);
    place_tensors(tensors, count, 2, &header, &data_bytes);
    ps_buffer_printf(&header, "}%*s", (int)(7 - header.size % 8), "");
    for (size_t i = 0; i < count; i++)
        tensors[i].offset += sizeof(uint64_t) + header.size;
    const ps_status status =
        header.failed ? PS_FAIL_MEMORY(error) : start_weights(writer, &header, data_bytes, error);
    ps_buffer_free(&header);
    return status;
}

ps_status ps_writer_write(ps_writer *writer, const ps_tensor *tensor, uint64_t first_byte,
                          const void *bytes, size_t size, ps_error *error)
{
    return write_at(writer->weights, tensor->offset + first_byte, bytes, size)
               ? PS_OK
               : fail(writer, WEIGHTS, error);
}

/* ---- The end ---- */

static ps_status write_config(const ps_writer *writer, json_object *config, ps_error *error)
{
    const char *text = ps_json_format(config, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
    if (!*text)
        return PS_FAIL_MEMORY(error);
    const size_t size = strlen(text);
    const int file = create_file(writer, STAGED_CONFIG);
    const bool ok = file >= 0 && write_at(file, 0, text, size) && write_at(file, size, "\n", 1);
    return finish_file(writer, CONFIG, file, ok, error);
}

static ps_status move_out(const ps_writer *writer, DIR *staging, const char *staged_name,
                          const char *name, ps_error *error)
{
    return renameat(dirfd(staging), staged_name, dirfd(writer->listing), name) == 0
               ? PS_OK
               : fail(writer, name, error);
}

static ps_status move_all_out(const ps_writer *writer, DIR *staging, ps_error *error)
{
    for (const char *name; (name = next_name(staging, ""));) {
        if (name[0] == '.')
            continue;
        const int receipt = create_file(writer, receipt_name(name).text);
        if (receipt < 0)
            return fail(writer, name, error);
        close(receipt);
        PS_TRY(move_out(writer, staging, name, name, error));
    }
    return move_out(writer, staging, STAGED_CONFIG, CONFIG, error);
}

ps_status ps_writer_commit(ps_writer *writer, json_object *config, ps_error *error)
{
    if (fsync(writer->weights) != 0)
        return fail(writer, WEIGHTS, error);
    PS_TRY(write_config(writer, config, error));
    DIR *staging = open_folder(AT_FDCWD, writer->staging.text);
    if (!staging)
        return fail(writer, STAGING, error);
    const ps_status status = move_all_out(writer, staging, error);
    closedir(staging);
    writer->committed = status == PS_OK;
    return status;
}
