#include "format/safetensors.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "format/remote.h"

enum { MAX_HEADER_BYTES = 100000000 };

/* Where the shards are. */
typedef struct {
    const char *folder;
    ps_remote_model *remote; /* or NULL */
} location;

/* ---- One file's header ---- */

static bool read_sizes(json_object *list, size_t count, int64_t *sizes)
{
    if (!json_object_is_type(list, json_type_array) || ps_json_length(list) != count)
        return false;
    for (size_t i = 0; i < count; i++) {
        json_object *item = json_object_array_get_idx(list, i);
        if (!json_object_is_type(item, json_type_int) || json_object_get_int64(item) < 0)
            return false;
        sizes[i] = json_object_get_int64(item);
    }
    return true;
}

/* Fills in the type, the shape and the span, counted from the start of the data. */
static bool parse_entry(json_object *entry, ps_tensor *tensor)
{
    json_object *shape = ps_json_get(entry, "shape");
    const size_t rank = ps_json_length(shape);
    int64_t span[2];
    tensor->dtype = ps_json_get_string(entry, "dtype");
    if (!tensor->dtype || rank > PS_TENSOR_MAX_RANK || !read_sizes(shape, rank, tensor->shape) ||
        !read_sizes(ps_json_get(entry, "data_offsets"), 2, span) || span[1] < span[0])
        return false;
    tensor->rank = (int32_t)rank;
    tensor->offset = (uint64_t)span[0];
    tensor->size = (uint64_t)(span[1] - span[0]);
    uint64_t size = ps_dtype_bytes(tensor->dtype);
    for (size_t i = 0; i < rank; i++)
        if (__builtin_mul_overflow(size, (uint64_t)tensor->shape[i], &size))
            return false;
    return size == tensor->size || ps_dtype_bytes(tensor->dtype) == 0;
}

static ps_status add_tensor(ps_checkpoint *checkpoint, const ps_shard *source, uint64_t data_start,
                            const char *name, json_object *entry, ps_error *error)
{
    ps_tensor tensor = {.path = source->path, .file = source->file};
    const size_t rank = ps_json_length(ps_json_get(entry, "shape"));
    if (rank > PS_TENSOR_MAX_RANK)
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s: tensor %s has %zu axes, and the limit is %d",
                       source->path, name, rank, PS_TENSOR_MAX_RANK);
    if (!parse_entry(entry, &tensor))
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: tensor %s has no valid type, shape and offsets: %.200s", source->path,
                       name, ps_json_text(entry));
    tensor.offset += data_start;
    tensor.name = name;
    return ps_checkpoint_add(checkpoint, tensor, error);
}

/* The tensors must cover the data exactly. */
static ps_status check_spans(ps_tensor *tensors, size_t count, uint64_t data_start,
                             uint64_t file_size, ps_error *error)
{
    ps_tensors_sort_by_offset(tensors, count);
    uint64_t end = data_start;
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].offset != end)
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           "%s: tensor %s overlaps the one before it or leaves a gap",
                           tensors->path, tensors[i].name);
        end += tensors[i].size;
    }
    if (end != file_size)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: the file is %s: it has %" PRIu64 " bytes, and its header says %" PRIu64,
                       tensors->path, end > file_size ? "truncated" : "too long", file_size, end);
    return PS_OK;
}

/* Bytes near the start of a shard, and the size of the whole. */
static ps_status read_start(location from, const ps_shard *source, size_t offset, size_t size,
                            void *bytes, uint64_t *file_size, ps_error *error)
{
    if (from.remote) {
        const char *start;
        PS_TRY(from.remote->read_start(from.remote, source->name, offset + size, &start, file_size,
                                       error));
        if (*file_size < offset + size)
            return PS_FAIL(error, PS_ERROR_FORMAT, "%s: the file is truncated", source->path);
        memcpy(bytes, start + offset, size);
        return PS_OK;
    }
    struct stat facts;
    if (fstat(source->file, &facts) != 0)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", source->path, strerror(errno));
    *file_size = (uint64_t)facts.st_size;
    const ps_tensor whole = {.path = source->path, .file = source->file};
    return ps_tensor_read(&whole, offset, size, bytes, error);
}

static ps_status read_header(location from, const ps_shard *source, json_object **header,
                             uint64_t *data_start, uint64_t *file_size, ps_error *error)
{
    uint64_t size;
    PS_TRY(read_start(from, source, 0, sizeof size, &size, file_size, error));
    if (memcmp(&size, "version ", sizeof size) == 0)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: a Git LFS pointer, not the weights; run git lfs pull", source->path);
    if (size == 0 || (size > MAX_HEADER_BYTES && size > *file_size))
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s: not a safetensors file", source->path);
    if (size > MAX_HEADER_BYTES)
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s: the header is larger than the limit of %d MB",
                       source->path, MAX_HEADER_BYTES / 1000000);
    *data_start = sizeof size + size;
    char *text = malloc(size);
    if (!text)
        return PS_FAIL_MEMORY(error);
    ps_status status = read_start(from, source, sizeof size, size, text, file_size, error);
    if (status == PS_OK && ps_json_parse(text, size, header, error) != PS_OK)
        status = ps_error_prefix(error, "%s: header", source->path);
    free(text);
    return status;
}

static ps_status add_tensors(ps_checkpoint *checkpoint, const ps_shard *source, json_object *header,
                             uint64_t data_start, uint64_t file_size, ps_error *error)
{
    if (!json_object_is_type(header, json_type_object))
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s: not a safetensors file", source->path);
    const char *version =
        ps_json_get_string(ps_json_get(header, "__metadata__"), PS_FORMAT_VERSION_KEY);
    if (version && strcmp(version, PS_FORMAT_VERSION) != 0)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "%s: written in format version %.20s, and this Penstock reads version %s",
                       source->path, version, PS_FORMAT_VERSION);
    const size_t first = checkpoint->n_tensors;
    json_object_iter entry;
    json_object_object_foreachC(header, entry)
    {
        if (strcmp(entry.key, "__metadata__") != 0)
            PS_TRY(add_tensor(checkpoint, source, data_start, entry.key, entry.val, error));
    }
    if (checkpoint->n_tensors == first)
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s: holds no tensors", source->path);
    return check_spans(checkpoint->tensors + first, checkpoint->n_tensors - first, data_start,
                       file_size, error);
}

/* ---- The folder ---- */

/* Drops the tensors from `first` on that the index doesn't place in the shard `name`. */
static void keep_indexed(ps_checkpoint *checkpoint, size_t first, const json_object *index,
                         const char *name)
{
    size_t kept = first;
    for (size_t i = first; i < checkpoint->n_tensors; i++) {
        const char *home = ps_json_get_string(index, checkpoint->tensors[i].name);
        if (home && strcmp(home, name) == 0)
            checkpoint->tensors[kept++] = checkpoint->tensors[i];
    }
    checkpoint->n_tensors = kept;
}

/* Does nothing for a shard that is open already. `index` is NULL for a model in one file. */
static ps_status add_shard(ps_checkpoint *checkpoint, location from, const char *name,
                           const json_object *index, ps_error *error)
{
    for (size_t i = 0; i < checkpoint->n_shards; i++)
        if (strcmp(checkpoint->shards[i].name, name) == 0)
            return PS_OK;
    const ps_path path = ps_path_join(from.folder, name);
    ps_shard source = {name, path.text, -1};
    if (!from.remote)
        source.file = open(path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not hang */
    if (!from.remote && source.file < 0)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path.text, strerror(errno));
    PS_TRY(ps_checkpoint_add_shard(checkpoint, &source, error));

    const size_t first = checkpoint->n_tensors;
    json_object *header = NULL;
    uint64_t data_start = 0, file_size = 0;
    ps_status status = read_header(from, &source, &header, &data_start, &file_size, error);
    if (status == PS_OK)
        status = add_tensors(checkpoint, &source, header, data_start, file_size, error);
    json_object_put(header);
    if (status == PS_OK && index)
        keep_indexed(checkpoint, first, index, name);
    return status;
}

static const char SINGLE_NAME[] = "model.safetensors";
static const char INDEX_NAME[] = "model.safetensors.index.json";

bool ps_folder_has_safetensors(const char *folder)
{
    return ps_path_exists(ps_path_join(folder, SINGLE_NAME).text) ||
           ps_path_exists(ps_path_join(folder, INDEX_NAME).text);
}

static ps_status add_indexed_shards(ps_checkpoint *checkpoint, location from, json_object *index,
                                    ps_error *error)
{
    if (!json_object_is_type(index, json_type_object))
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s/%s: has no weight_map", from.folder, INDEX_NAME);
    json_object_iter entry;
    json_object_object_foreachC(index, entry)
    {
        const char *name = ps_json_get_string(index, entry.key);
        if (!name || strchr(name, '/'))
            return PS_FAIL(error, PS_ERROR_FORMAT, "%s/%s: %.200s is not a file of this folder",
                           from.folder, INDEX_NAME, ps_json_text(entry.val));
        PS_TRY(add_shard(checkpoint, from, name, index, error));
    }
    return PS_OK;
}

/* Says what the folder holds in place of weights that Penstock reads. */
static ps_status explain_absence(const char *folder, ps_error *error)
{
    static const char *const other_formats[] = {".bin", ".pth", ".pt", ".npz", ".h5", ".onnx"};
    ps_error_set(error, PS_ERROR_FILE, "%s: has neither model.safetensors nor %s", folder,
                 INDEX_NAME);
    DIR *listing = opendir(folder);
    if (!listing)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", folder, strerror(errno));
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *extension = strrchr(entry->d_name, '.');
        for (size_t i = 0; extension && i < PS_COUNT(other_formats); i++)
            if (strcmp(extension, other_formats[i]) == 0)
                ps_error_set(error, PS_ERROR_UNSUPPORTED,
                             "%s: has no model.safetensors, and %s weights (%s) are not supported",
                             folder, extension, entry->d_name);
    }
    closedir(listing);
    return error->code;
}

static ps_status add_folder(ps_checkpoint *checkpoint, const char *folder, ps_error *error)
{
    const location from = {.folder = folder};
    /* As in transformers, the single file comes before an index. */
    const ps_path single = ps_path_join(folder, SINGLE_NAME);
    if (ps_path_exists(single.text))
        return add_shard(checkpoint, from, SINGLE_NAME, NULL, error);
    json_object *index;
    PS_TRY(ps_json_read_optional(folder, INDEX_NAME, &index, error));
    if (!index)
        return explain_absence(folder, error);
    const ps_status status =
        add_indexed_shards(checkpoint, from, ps_json_get(index, "weight_map"), error);
    json_object_put(index);
    return status;
}

static ps_status add_remote(ps_checkpoint *checkpoint, location from, ps_error *error)
{
    json_object *index = from.remote->index;
    return index ? add_indexed_shards(checkpoint, from, ps_json_get(index, "weight_map"), error)
                 : add_shard(checkpoint, from, SINGLE_NAME, NULL, error);
}

static ps_status open_checkpoint(location from, ps_checkpoint **checkpoint, ps_error *error)
{
    *checkpoint = NULL;
    ps_checkpoint *opened = calloc(1, sizeof *opened);
    if (!opened)
        return PS_FAIL_MEMORY(error);
    ps_status status =
        from.remote ? add_remote(opened, from, error) : add_folder(opened, from.folder, error);
    if (status == PS_OK && opened->n_tensors == 0)
        status = PS_FAIL(error, PS_ERROR_FORMAT, "%s/%s: names no tensor of its shards",
                         from.folder, INDEX_NAME);
    if (status == PS_OK)
        status = ps_checkpoint_sort(opened, error);
    if (status != PS_OK) {
        ps_checkpoint_destroy(opened);
        return status;
    }
    *checkpoint = opened;
    return PS_OK;
}

ps_status ps_checkpoint_open(const char *folder, ps_checkpoint **checkpoint, ps_error *error)
{
    return open_checkpoint((location){.folder = folder}, checkpoint, error);
}

ps_status ps_checkpoint_open_remote(ps_remote_model *remote, ps_checkpoint **checkpoint,
                                    ps_error *error)
{
    return open_checkpoint((location){remote->name, remote}, checkpoint, error);
}
