#include "models/quantize.h"

#include <string.h>

#include "base/file.h"
#include "format/affine.h"
#include "format/writer.h"
#include "models/mlx_config.h"
#include "models/model.h"
#include "plan/builder.h"

enum { CHUNK_ELEMENTS = 1 << 20, MIN_GROUP_SIZE = 32 };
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

/* One tensor of mlx-lm's model: the same rows of one or more weights. A vector is one row. */
typedef struct {
    const ps_weight *weights; /* of floats, all of one type */
    int32_t n_weights, first_row, n_rows;
    ps_weight_format format; /* to write */
    ps_tensor *outputs;      /* its floats, or else its codes, scales and biases */
    /* In place of `weights`: n_weights equal parts, whose rows are values. */
    const ps_vector *vector;
} item;

typedef struct {
    const ps_settings *settings;
    const char *folder;
    const volatile sig_atomic_t *stop;
    ps_error *error;
    ps_model *model;
    json_object *config;
    ps_name_roots roots; /* of the sources */
    const char *prefix;  /* of the outputs */
    ps_writer *writer;
    ps_arena memory;

    const ps_tensor *sources;
    bool *is_taken; /* for each of the sources */
    item *items;
    ps_tensor *outputs;
    size_t n_sources, n_items, n_outputs;
    int32_t n_matrices, n_quantized; /* without the routers that are meant to stay in floats */
    ps_progress progress;

    float *floats;       /* [CHUNK_ELEMENTS] */
    ps_weight_rows rows; /* the same chunk, quantised */
} job;

/* ---- What is written ---- */

typedef struct {
    char text[256];
} tensor_name;

/* A source's name as a text model's in mlx-lm, which keeps all but the head under "model." or
 * Nemotron's "backbone.". It is empty if the source is no part of the text model. */
static tensor_name plain_name(const job *work, const char *name)
{
    const char *head = ps_name_below(name, work->roots.head), *root = "model.", *rest = name;
    if (ps_name_below(name, "mtp.")) { /* Qwen's, which may lie beside names without a root */
        rest = NULL;
    } else if (head && ps_name_below(head, "lm_head.")) {
        root = "";
        rest = head;
    } else if (work->roots.model) {
        rest = ps_name_below(name, work->roots.model);
    } else if (ps_name_below(name, "transformer.")) {
        rest += strlen("transformer.");
    } else if (ps_name_below(name, "model.") || ps_name_below(name, "backbone.") ||
               ps_name_below(name, "lm_head.")) {
        root = "";
    }
    tensor_name plain = {""};
    if (rest)
        snprintf(plain.text, sizeof plain.text, "%s%s", root, rest);
    return plain;
}

/* `output` has a plain name, whose last word `suffix` replaces. */
static ps_status add_output(job *work, ps_tensor output, const char *suffix)
{
    const char *name = output.name, *last_word = strrchr(name, '.');
    char text[sizeof(tensor_name) + 32];
    snprintf(text, sizeof text, "%s%.*s%s", work->prefix, (int)(last_word - name), name,
             suffix ? suffix : last_word);
    output.name = ps_arena_copy(&work->memory, text, strlen(text));
    work->outputs[work->n_outputs++] = output;
    return output.name ? PS_OK : PS_FAIL_MEMORY(work->error);
}

static ps_weight_format choose_format(job *work, const ps_weight *weight,
                                      ps_mlx_precision precision)
{
    ps_weight_format format = {(int32_t)work->settings->bits, (int32_t)work->settings->group_size,
                               .type = weight->format.type};
    if (precision == PS_MLX_FLOATS)
        return weight->format;
    work->n_matrices++;
    if (precision == PS_MLX_8_BITS && weight->columns % format.group_size == 0)
        format = (ps_weight_format){8, 64, .type = format.type};
    if (weight->columns % format.group_size)
        return weight->format;
    work->n_quantized++;
    return format;
}

/* `output` has the name and the shape of the item in floats. */
static ps_status add_item(job *work, item added, ps_tensor output)
{
    const ps_weight_format format = added.format;
    for (const ps_weight *weight = added.weights; weight < added.weights + added.n_weights;
         weight++)
        for (int32_t i = 0; i < weight->n_parts; i++)
            work->is_taken[weight->parts[i].values - work->sources] = true;
    added.outputs = &work->outputs[work->n_outputs];
    work->items[work->n_items++] = added;
    work->progress.total_bytes +=
        (uint64_t)added.n_weights * added.n_rows * ps_weight_row_bytes(added.weights);

    output.dtype = ps_float_type_dtype(format.type);
    if (!format.bits)
        return add_output(work, output, NULL);
    ps_tensor codes = output;
    codes.dtype = "U32";
    codes.shape[codes.rank - 1] = added.weights->columns / 32 * format.bits;
    output.shape[output.rank - 1] /= format.group_size;
    PS_TRY(add_output(work, codes, NULL));
    PS_TRY(add_output(work, output, ".scales"));
    return add_output(work, output, ".biases");
}

static ps_status add_mlx_vector(job *work, const ps_mlx_module *module)
{
    item added = {NULL,
                  PS_MAX(module->n_stacked, 1),
                  module->first_row,
                  module->n_rows,
                  .outputs = &work->outputs[work->n_outputs],
                  .vector = &ps_model_plan(work->model)->vectors[module->vector]};
    ps_tensor_float_type(module->source, &added.format.type);
    work->items[work->n_items++] = added;
    work->is_taken[module->source - work->sources] = true;
    ps_tensor output = *module->source;
    output.name = module->name;
    output.shape[output.rank - 1] = module->n_rows;
    return add_output(work, output, NULL);
}

static ps_status add_mlx_module(job *work, const ps_mlx_module *module)
{
    if (module->source)
        return add_mlx_vector(work, module);
    const ps_weight *weights = ps_model_plan(work->model)->weights + module->weight;
    const item added = {weights, PS_MAX(module->n_stacked, 1), module->first_row, module->n_rows,
                        .format = choose_format(work, weights, module->precision)};
    char name[sizeof module->name + sizeof ".weight"];
    snprintf(name, sizeof name, "%s.weight", module->name);
    const ps_tensor single = {name, .rank = 2, .shape = {module->n_rows, weights->columns}};
    const ps_tensor stack = {name, .rank = 3,
                             .shape = {module->n_stacked, module->n_rows, weights->columns}};
    tensor_name path;
    snprintf(path.text, sizeof path.text, "%s%s", work->prefix, module->name);
    if (module->precision == PS_MLX_8_BITS && added.format.bits &&
        !ps_mlx_config_override(work->config, path.text, added.format))
        return PS_FAIL_MEMORY(work->error);
    return add_item(work, added, module->n_stacked ? stack : single);
}

/* A convolution's weight may lack its axis of 1. */
static bool is_taps(const ps_tensor *source)
{
    return ps_name_ends_with(source->name, ".conv1d.weight");
}

/* A whole tensor of the source: a matrix, a vector, or a convolution's taps. */
static ps_status add_tensor(job *work, const ps_tensor *source, bool transposed)
{
    ps_weight *weight = ps_arena_alloc(&work->memory, 1, sizeof *weight);
    if (!weight)
        return PS_FAIL_MEMORY(work->error);
    const tensor_name name = plain_name(work, source->name);
    ps_tensor output = *source;
    output.name = name.text;
    if (transposed) {
        output.shape[0] = source->shape[1];
        output.shape[1] = source->shape[0];
    } else if (is_taps(source)) { /* MLX has [channels, taps, 1], which is the same bytes */
        output.shape[1] *= source->rank == 3 ? output.shape[2] : 1;
        output.shape[2] = 1;
        output.rank = 3;
    }
    ps_weight_part part = {.rows = source->rank == 1 ? 1 : (int32_t)output.shape[0],
                           .values = source,
                           .transposed_rows = transposed ? (int32_t)output.shape[0] : 0};
    ps_tensor_float_type(source, &part.format.type);
    *weight = ps_builder_stack(&part, 1, (int32_t)output.shape[source->rank > 1]);
    const ps_weight_format format =
        choose_format(work, weight, output.rank == 2 ? PS_MLX_AS_ASKED : PS_MLX_FLOATS);
    return add_item(work, (item){weight, 1, 0, weight->rows, .format = format}, output);
}

static ps_status refuse_quantized(const job *work)
{
    const ps_plan *plan = ps_model_plan(work->model);
    for (int32_t i = 0; i < plan->n_weights; i++)
        for (int32_t part = 0; part < plan->weights[i].n_parts; part++)
            if (plan->weights[i].parts[part].scales)
                return PS_FAIL(work->error, PS_ERROR_UNSUPPORTED,
                               "%s: the model is quantised already; start from its original",
                               work->folder);
    return PS_OK;
}

/* The modules that mlx-lm rearranges, the plan's other matrices, and all that isn't a matrix. A
 * copy of a tied head is none of these. As in mlx-lm, only the text model is kept. */
static ps_status list_items(job *work)
{
    const ps_plan *plan = ps_model_plan(work->model);
    size_t n_modules;
    const ps_mlx_module *modules = ps_model_mlx_modules(work->model, &n_modules);
    work->sources = ps_checkpoint_tensors(ps_model_checkpoint(work->model), &work->n_sources);
    work->roots = ps_checkpoint_roots(ps_model_checkpoint(work->model));
    const size_t most = work->n_sources + n_modules;
    work->is_taken = ps_arena_alloc(&work->memory, work->n_sources, sizeof *work->is_taken);
    work->items = ps_arena_alloc(&work->memory, most, sizeof *work->items);
    work->outputs = ps_arena_alloc(&work->memory, 3 * most, sizeof *work->outputs);
    if (!work->is_taken || !work->items || !work->outputs)
        return PS_FAIL_MEMORY(work->error);

    for (size_t i = 0; i < n_modules; i++)
        PS_TRY(add_mlx_module(work, &modules[i]));
    for (const ps_weight *weight = plan->weights; weight < plan->weights + plan->n_weights;
         weight++)
        for (const ps_weight_part *part = weight->parts; part < weight->parts + weight->n_parts;
             part++)
            if (!work->is_taken[part->values - work->sources])
                PS_TRY(add_tensor(work, part->values, part->transposed_rows > 0));
    for (size_t i = 0; i < work->n_sources; i++) {
        const ps_tensor *source = &work->sources[i];
        const bool is_matrix = source->rank == 2 && !is_taps(source);
        if (!work->is_taken[i] && !is_matrix && !ps_source_is_derived(source->name) &&
            plain_name(work, source->name).text[0])
            PS_TRY(add_tensor(work, source, false));
    }
    if (work->n_quantized == 0)
        return PS_FAIL(work->error, PS_ERROR_ARGUMENT,
                       "groups of %d divide the width of none of the model's matrices",
                       (int)work->settings->group_size);
    return PS_OK;
}

/* ---- The tensors ---- */

/* Some rows of one of an item's weights. */
typedef struct {
    const item *item;
    int32_t index, first, n_rows; /* `first` counts from the item's first_row */
} chunk;

static ps_status write_chunk(job *work, chunk at, const ps_tensor *output, const void *bytes)
{
    const uint64_t row_bytes = output->size / at.item->n_weights / at.item->n_rows;
    const uint64_t first = (uint64_t)at.index * at.item->n_rows + at.first;
    return ps_writer_write(work->writer, output, first * row_bytes, bytes, at.n_rows * row_bytes,
                           work->error);
}

static ps_status refuse_values(const job *work, const ps_weight *weight, int32_t row)
{
    const ps_weight_part *part = weight->parts;
    while (row >= part->rows)
        row -= part++->rows;
    return PS_FAIL(work->error, PS_ERROR_FORMAT, "%s: tensor %s has values that aren't finite",
                   part->values->path, part->values->name);
}

static ps_status convert_chunk(job *work, chunk at)
{
    const ps_weight *weight = &at.item->weights[at.index];
    const ps_weight_format format = at.item->format;
    const ps_tensor *outputs = at.item->outputs;
    const int32_t first = at.item->first_row + at.first;
    if (!format.bits) {
        PS_TRY(ps_weight_read(weight, first, at.n_rows, &(ps_weight_rows){.values = work->floats},
                              work->error));
        return write_chunk(work, at, outputs, work->floats);
    }
    const size_t count = (size_t)at.n_rows * weight->columns;
    PS_TRY(ps_weight_read_floats(weight, first, at.n_rows, work->floats, work->error));
    if (!ps_affine_quantize(format, work->floats, count, &work->rows))
        return refuse_values(work, weight, first);
    PS_TRY(write_chunk(work, at, &outputs[0], work->rows.values));
    ps_floats_narrow(format.type, work->rows.scales, count / format.group_size, work->floats);
    PS_TRY(write_chunk(work, at, &outputs[1], work->floats));
    ps_floats_narrow(format.type, work->rows.biases, count / format.group_size, work->floats);
    return write_chunk(work, at, &outputs[2], work->floats);
}

static void report_progress(const job *work)
{
    if (work->settings->progress)
        work->settings->progress(work->settings->progress_user, &work->progress);
}

static ps_status convert_vector(job *work, const item *source)
{
    const size_t pitch = source->vector->size / source->n_weights;
    for (chunk at = {source, .n_rows = source->n_rows}; at.index < source->n_weights; at.index++) {
        const float *values = source->vector->values + at.index * pitch + source->first_row;
        ps_floats_narrow(source->format.type, values, at.n_rows, work->floats);
        PS_TRY(write_chunk(work, at, source->outputs, work->floats));
    }
    return PS_OK;
}

static ps_status convert_item(job *work, const item *source)
{
    if (source->vector)
        return convert_vector(work, source);
    const int32_t chunk_rows = CHUNK_ELEMENTS / source->weights->columns;
    for (chunk at = {.item = source}; at.index < source->n_weights; at.index++)
        for (at.first = 0; at.first < source->n_rows; at.first += chunk_rows) {
            if (*work->stop)
                return PS_FAIL(work->error, PS_ERROR_FILE, "interrupted; %s was not written",
                               work->settings->output);
            at.n_rows = PS_MIN(chunk_rows, source->n_rows - at.first);
            PS_TRY(convert_chunk(work, at));
            work->progress.done_bytes += at.n_rows * ps_weight_row_bytes(source->weights);
            report_progress(work);
        }
    return PS_OK;
}

static ps_status convert_items(job *work)
{
    const size_t n_groups = CHUNK_ELEMENTS / MIN_GROUP_SIZE;
    work->floats = ps_arena_alloc(&work->memory, CHUNK_ELEMENTS, sizeof(float));
    work->rows.values = ps_arena_alloc(&work->memory, CHUNK_ELEMENTS, 1);
    work->rows.scales = ps_arena_alloc(&work->memory, n_groups, sizeof(float));
    work->rows.biases = ps_arena_alloc(&work->memory, n_groups, sizeof(float));
    if (!work->floats || !work->rows.values || !work->rows.scales || !work->rows.biases)
        return PS_FAIL_MEMORY(work->error);
    for (size_t i = 0; i < work->n_items; i++)
        PS_TRY(convert_item(work, &work->items[i]));
    return PS_OK;
}

/* A copy has no place for what follows an embedding model's pooling. */
static ps_status open_to_generate(job *work)
{
    PS_TRY(ps_model_open(work->folder, &work->model, work->error));
    if (!ps_model_readout(work->model))
        return PS_OK;
    const ps_model_source source = {.folder = work->folder, .pooling.choice = PS_POOL_NONE};
    ps_model_destroy(work->model);
    const ps_status status = ps_model_open_source(&source, &work->model, work->error);
    if (status == PS_ERROR_MEMORY)
        return status;
    if (status != PS_OK)
        return PS_FAIL(work->error, PS_ERROR_UNSUPPORTED,
                       "%s: the model only embeds or reranks, and quantize writes models that "
                       "generate; a GGUF file of it would run",
                       work->folder);
    ps_log(work->settings, "the copy won't have the files that say how the model embeds: its "
                           "pooling, its prompts and any layers after them");
    return PS_OK;
}

static ps_status run(job *work)
{
    const ps_settings *settings = work->settings;
    const ps_path config_path = ps_path_join(work->folder, "config.json");
    PS_TRY(ps_weight_check_affine(settings->bits, settings->group_size, work->error));
    PS_TRY(open_to_generate(work));
    PS_TRY(refuse_quantized(work));
    PS_TRY(ps_json_read_file(config_path.text, &work->config, work->error));
    const ps_weight_format asked = {.bits = (int32_t)settings->bits,
                                    .group_size = (int32_t)settings->group_size};
    if (!ps_mlx_config_update(work->config, ps_model_plan(work->model), asked))
        return PS_FAIL_MEMORY(work->error);
    work->prefix = ps_mlx_config_prefix(work->config);
    PS_TRY(list_items(work));

    PS_TRY(ps_writer_create(settings->output, &work->writer, work->error));
    PS_TRY(ps_writer_declare(work->writer, work->outputs, work->n_outputs, work->error));
    for (size_t i = 0; i < PS_COUNT(COMPANION_FILES); i++)
        PS_TRY(ps_writer_copy(work->writer, work->folder, COMPANION_FILES[i], work->error));
    PS_TRY(ps_writer_copy_folder(work->writer, work->folder, "additional_chat_templates",
                                 work->error));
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
