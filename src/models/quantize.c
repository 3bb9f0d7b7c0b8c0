#include "models/quantize.h"

#include <string.h>

#include "base/file.h"
#include "format/affine.h"
#include "format/writer.h"
#include "models/model.h"
#include "plan/builder.h"

enum { CHUNK_ELEMENTS = 1 << 20 };
_Static_assert(CHUNK_ELEMENTS >= 3 * PS_MAX_WIDTH, "a chunk holds the bias of q, k and v");

static const char *const COMPANION_FILES[] = {
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "LICENSE",
};

/* One tensor of the source. A vector is a matrix of one row. */
typedef struct {
    ps_weight weight;
    bool is_quantized;
    ps_tensor *outputs; /* its floats, or else its codes, scales and biases */
} item;

typedef struct {
    const ps_settings *settings;
    const char *folder;
    const volatile sig_atomic_t *stop;
    ps_error *error;
    ps_model *model;
    json_object *config;
    ps_writer *writer;
    ps_arena memory;

    item *items;
    ps_tensor *outputs;
    size_t n_items, n_outputs;
    int32_t n_matrices, n_quantized;
    ps_progress progress;

    float *floats;       /* [CHUNK_ELEMENTS] */
    ps_weight_rows rows; /* the same chunk, quantised */
} job;

/* ---- What is written ---- */

/* mlx-lm keeps all but the head under "model.". `suffix` replaces the name's last word. */
static ps_status add_output(job *work, const ps_tensor *source, const char *suffix,
                            ps_tensor output)
{
    const char *name = source->name, *prefix = "model.";
    if (strncmp(name, "transformer.", strlen("transformer.")) == 0)
        name += strlen("transformer.");
    if (strncmp(name, prefix, strlen(prefix)) == 0 || strcmp(name, "lm_head.weight") == 0)
        prefix = "";
    const char *last_word = strrchr(name, '.');
    char text[256];
    snprintf(text, sizeof text, "%s%.*s%s", prefix, (int)(last_word - name), name,
             suffix ? suffix : last_word);
    output.name = ps_arena_copy(&work->memory, text, strlen(text));
    work->outputs[work->n_outputs++] = output;
    return output.name ? PS_OK : PS_FAIL_MEMORY(work->error);
}

static ps_status add_item(job *work, ps_weight_part part, int32_t columns)
{
    const ps_tensor *source = part.values;
    const int64_t bits = work->settings->bits, group_size = work->settings->group_size;
    if (part.format.bits)
        return PS_FAIL(work->error, PS_ERROR_UNSUPPORTED,
                       "%s: the model is quantised already; start from its original", work->folder);
    const bool is_matrix = source->rank == 2, is_quantized = is_matrix && columns % group_size == 0;
    work->items[work->n_items++] = (item){{part.rows, columns, part.format, 1, .parts = {part}},
                                          is_quantized,
                                          &work->outputs[work->n_outputs]};
    work->n_matrices += is_matrix;
    work->n_quantized += is_quantized;
    work->progress.total_bytes += source->size;

    ps_tensor output = {
        .dtype = source->dtype, .rank = source->rank, .shape = {part.rows, columns}};
    if (!is_matrix)
        output.shape[0] = columns;
    if (!is_quantized)
        return add_output(work, source, NULL, output);
    const ps_tensor codes = {.dtype = "U32", .rank = 2, .shape = {part.rows, columns * bits / 32}};
    output.shape[1] = columns / group_size;
    PS_TRY(add_output(work, source, NULL, codes));
    PS_TRY(add_output(work, source, ".scales", output));
    return add_output(work, source, ".biases", output);
}

/* The plan's matrices and the checkpoint's vectors. A copy of a tied head is in neither. */
static ps_status list_items(job *work)
{
    const ps_plan *plan = ps_model_plan(work->model);
    size_t count;
    const ps_tensor *tensors = ps_checkpoint_tensors(ps_model_checkpoint(work->model), &count);
    work->items = ps_arena_alloc(&work->memory, count, sizeof *work->items);
    work->outputs = ps_arena_alloc(&work->memory, 3 * count, sizeof *work->outputs);
    if (!work->items || !work->outputs)
        return PS_FAIL_MEMORY(work->error);
    for (const ps_weight *weight = plan->weights; weight < plan->weights + plan->n_weights;
         weight++)
        for (int32_t i = 0; i < weight->n_parts; i++)
            PS_TRY(add_item(work, weight->parts[i], weight->columns));
    for (const ps_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        ps_weight_part part = {.rows = 1, .values = tensor};
        if (tensor->rank == 1 && !ps_source_is_derived(tensor->name) &&
            ps_tensor_float_type(tensor, &part.format.type))
            PS_TRY(add_item(work, part, (int32_t)tensor->shape[0]));
    }
    if (work->n_quantized == 0)
        return PS_FAIL(work->error, PS_ERROR_ARGUMENT,
                       "groups of %d divide the width of none of the model's matrices",
                       (int)work->settings->group_size);
    return PS_OK;
}

/* ---- The config ---- */

/* Takes `value`, which is NULL without memory. */
static bool set(json_object *object, const char *key, json_object *value)
{
    if (value && json_object_object_add(object, key, value) == 0)
        return true;
    json_object_put(value);
    return false;
}

static bool set_default(json_object *object, const char *key, json_object *value)
{
    if (!ps_json_get(object, key))
        return set(object, key, value);
    json_object_put(value);
    return true;
}

/* mlx-lm reads most families' rope only in the older spelling, and defaults to another theta. */
static bool spell_rope_for_mlx(json_object *config)
{
    json_object *saved = ps_json_get(config, "rope_parameters");
    json_object *theta = ps_json_get(ps_json_get(config, "rope_scaling"), "rope_theta");
    theta = theta ? theta : ps_json_get(saved, "rope_theta");
    const char *kind = ps_json_get_string(saved, "rope_type");
    if (kind && strcmp(kind, "default") != 0 &&
        !set_default(config, "rope_scaling", json_object_get(saved)))
        return false;
    return theta ? set(config, "rope_theta", json_object_get(theta))
                 : set_default(config, "rope_theta", json_object_new_double(10000));
}

static ps_status update_config(job *work)
{
    const ps_plan *plan = ps_model_plan(work->model);
    const ps_embed_op *embed = &plan->ops[0].embed;
    const bool tied = plan->ops[plan->n_ops - 2].product.weight == embed->table;
    json_object *config = work->config, *format = json_object_new_object();
    const bool ok = set(config, "quantization", format) &&
                    set(format, "group_size", json_object_new_int64(work->settings->group_size)) &&
                    set(format, "bits", json_object_new_int64(work->settings->bits)) &&
                    set(format, "mode", json_object_new_string("affine")) &&
                    set(config, "quantization_config", json_object_get(format)) &&
                    set(config, "tie_word_embeddings", json_object_new_boolean(tied)) &&
                    (embed->position_table == PS_NONE
                         ? spell_rope_for_mlx(config)
                         : set_default(config, "n_ctx", json_object_new_int(plan->max_positions)));
    return ok ? PS_OK : PS_FAIL_MEMORY(work->error);
}

/* ---- The tensors ---- */

/* `bytes` holds rows of `output`, which has as many rows as `source`. */
static ps_status write_rows(job *work, const item *source, const ps_tensor *output, int32_t first,
                            int32_t n_rows, const void *bytes)
{
    const uint64_t row_bytes = output->size / source->weight.rows;
    return ps_writer_write(work->writer, output, first * row_bytes, bytes, n_rows * row_bytes,
                           work->error);
}

static ps_status convert_rows(job *work, const item *source, int32_t first, int32_t n_rows)
{
    const ps_weight *weight = &source->weight;
    if (!source->is_quantized) {
        PS_TRY(ps_weight_read(weight, first, n_rows, &(ps_weight_rows){.values = work->floats},
                              work->error));
        return write_rows(work, source, source->outputs, first, n_rows, work->floats);
    }
    const ps_weight_format format = {(int32_t)work->settings->bits,
                                     (int32_t)work->settings->group_size, weight->format.type};
    const size_t count = (size_t)n_rows * weight->columns;
    PS_TRY(ps_weight_read_floats(weight, first, n_rows, work->floats, work->error));
    if (!ps_affine_quantize(format, work->floats, count, &work->rows))
        return PS_FAIL(work->error, PS_ERROR_FORMAT, "%s: tensor %s has values that aren't finite",
                       weight->parts[0].values->path, weight->parts[0].values->name);
    PS_TRY(write_rows(work, source, &source->outputs[0], first, n_rows, work->rows.values));
    ps_floats_narrow(format.type, work->rows.scales, count / format.group_size, work->floats);
    PS_TRY(write_rows(work, source, &source->outputs[1], first, n_rows, work->floats));
    ps_floats_narrow(format.type, work->rows.biases, count / format.group_size, work->floats);
    return write_rows(work, source, &source->outputs[2], first, n_rows, work->floats);
}

static void report_progress(const job *work)
{
    if (work->settings->progress)
        work->settings->progress(work->settings->progress_user, &work->progress);
}

static ps_status convert_items(job *work)
{
    const size_t n_groups = CHUNK_ELEMENTS / work->settings->group_size;
    work->floats = ps_arena_alloc(&work->memory, CHUNK_ELEMENTS, sizeof(float));
    work->rows.values = ps_arena_alloc(&work->memory, CHUNK_ELEMENTS, 1);
    work->rows.scales = ps_arena_alloc(&work->memory, n_groups, sizeof(float));
    work->rows.biases = ps_arena_alloc(&work->memory, n_groups, sizeof(float));
    if (!work->floats || !work->rows.values || !work->rows.scales || !work->rows.biases)
        return PS_FAIL_MEMORY(work->error);
    for (const item *source = work->items; source < work->items + work->n_items; source++) {
        const ps_weight *weight = &source->weight;
        const int32_t chunk_rows = CHUNK_ELEMENTS / weight->columns;
        for (int32_t first = 0; first < weight->rows; first += chunk_rows) {
            if (*work->stop)
                return PS_FAIL(work->error, PS_ERROR_FILE, "interrupted; %s was not written",
                               work->settings->output);
            const int32_t n_rows = PS_MIN(chunk_rows, weight->rows - first);
            PS_TRY(convert_rows(work, source, first, n_rows));
            work->progress.done_bytes += n_rows * ps_weight_row_bytes(weight);
            report_progress(work);
        }
    }
    return PS_OK;
}

static ps_status run(job *work)
{
    const ps_settings *settings = work->settings;
    const ps_path config_path = ps_path_join(work->folder, "config.json");
    PS_TRY(ps_weight_check_affine(settings->bits, settings->group_size, work->error));
    PS_TRY(ps_model_open(work->folder, &work->model, work->error));
    PS_TRY(list_items(work));
    PS_TRY(ps_json_read_file(config_path.text, &work->config, work->error));
    PS_TRY(update_config(work));

    PS_TRY(ps_writer_create(settings->output, &work->writer, work->error));
    PS_TRY(ps_writer_declare(work->writer, work->outputs, work->n_outputs, work->error));
    for (size_t i = 0; i < PS_COUNT(COMPANION_FILES); i++)
        PS_TRY(ps_writer_copy(work->writer, work->folder, COMPANION_FILES[i], work->error));
    const ps_status status = convert_items(work);
    work->progress.ended = true;
    report_progress(work);
    PS_TRY(status);
    PS_TRY(ps_writer_commit(work->writer, work->config, work->error));
    if (work->n_quantized < work->n_matrices)
        ps_log(settings, "%d of %d matrices stay in floats: groups of %d don't divide their width",
               work->n_matrices - work->n_quantized, work->n_matrices, (int)settings->group_size);
    return PS_OK;
}

ps_status ps_quantize(const ps_settings *settings, const char *folder,
                      const volatile sig_atomic_t *stop, ps_error *error)
{
    job work = {settings, folder, stop, error, .progress = {.name = "quantising"}};
    const ps_status status = run(&work);
    ps_writer_destroy(work.writer);
    json_object_put(work.config);
    ps_model_destroy(work.model);
    ps_arena_free(&work.memory);
    return status;
}
