/* From a GGUF file's tensors to those that a family looks for. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "models/gguf/architecture.h"

static const ps_tensor_rename LLAMA_RENAMES[] = {
    {"token_embd", "model.embed_tokens"},
    {"output_norm", "model.norm"},
    {"output", "lm_head"},
    {"cls", "classifier.dense"},
    {"cls.output", "classifier.out_proj"},
    {".attn_norm", "input_layernorm"},
    {".attn_q", "self_attn.q_proj"},
    {".attn_k", "self_attn.k_proj"},
    {".attn_v", "self_attn.v_proj"},
    {".attn_q_norm", "self_attn.q_norm"},
    {".attn_k_norm", "self_attn.k_norm"},
    {".attn_output", "self_attn.o_proj"},
    {".ffn_norm", "post_attention_layernorm"},
    {".ffn_gate", "mlp.gate_proj"},
    {".ffn_up", "mlp.up_proj"},
    {".ffn_down", "mlp.down_proj"},
    {".ffn_gate_inp", "mlp.gate"},
    {".ffn_gate_exps", "mlp.switch_mlp.gate_proj"},
    {".ffn_up_exps", "mlp.switch_mlp.up_proj"},
    {".ffn_down_exps", "mlp.switch_mlp.down_proj"},
    {0},
};

const ps_tensor *ps_translate_find(const ps_translation *model, const char *format, ...)
{
    ps_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return ps_checkpoint_find(model->checkpoint, name.text);
}

bool ps_translate_has_any(const ps_translation *model, const char *ending)
{
    for (size_t i = 0; i < model->checkpoint->n_tensors; i++)
        if (ps_name_ends_with(model->checkpoint->tensors[i].name, ending))
            return true;
    return false;
}

void ps_translate_drop(ps_translation *model, const char *format, ...)
{
    ps_name start;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(start.text, sizeof start.text, format, arguments);
    va_end(arguments);
    for (size_t i = 0; i < model->checkpoint->n_tensors; i++)
        model->dropped[i] |= ps_name_below(model->checkpoint->tensors[i].name, start.text) != NULL;
}

/* ---- Names ---- */

/* If `name` starts with `from`, appends `to` with the number that # stood for, and returns the rest
 * of the name. Else NULL. */
static const char *replace_start(const char *name, const char *from, const char *to, ps_name *out)
{
    const char *number = name;
    size_t n_digits = 0;
    for (; *from; from++) {
        if (*from == '#') {
            number = name;
            n_digits = strspn(name, "0123456789");
        }
        if (*from == '#' ? n_digits == 0 : *from != *name)
            return NULL;
        name += *from == '#' ? n_digits : 1;
    }
    const size_t before = strcspn(to, "#");
    *out = ps_family_name("%s%.*s%.*s%s", out->text, (int)before, to,
                          to[before] ? (int)n_digits : 0, number, to + before + !!to[before]);
    return name;
}

/* `names` are the file's and the family's, and `from` is the index of the kind that `name` is. */
static bool apply(const char *name, const char *const names[2], int from, ps_name *renamed)
{
    ps_name out = *renamed;
    const char *rest = replace_start(name, names[from], names[!from], &out);
    if (!rest || (*rest && strcmp(rest, ".weight") != 0 && strcmp(rest, ".bias") != 0))
        return false;
    *renamed = ps_family_name("%s%s", out.text, rest);
    return true;
}

/* From the file's name to the family's, or `back`. Returns the rule that did it, or NULL. */
static const ps_tensor_rename *convert(const ps_gguf_architecture *architecture, const char *name,
                                       bool back, ps_name *renamed)
{
    const char *layers[] = {"blk.#.", architecture->layer_prefix ? architecture->layer_prefix
                                                                 : "model.layers.#."};
    *renamed = (ps_name){""};
    const char *in_layer = replace_start(name, layers[back], layers[!back], renamed);
    const ps_tensor_rename *tables[] = {architecture->renames, LLAMA_RENAMES};
    for (size_t i = 0; i < PS_COUNT(tables); i++)
        for (const ps_tensor_rename *rule = tables[i]; rule && rule->own; rule++) {
            const bool of_layer = rule->own[0] == '.';
            const char *names[] = {rule->own + of_layer, rule->published};
            if (of_layer == (in_layer != NULL) &&
                apply(in_layer ? in_layer : name, names, back, renamed))
                return rule;
        }
    return NULL;
}

bool ps_translate_back(const ps_translation *model, const char *published, ps_name *own)
{
    return convert(model->architecture, published, true, own) != NULL;
}

/* ---- Shapes and rows ---- */

static bool is_one_of(const char *name, const char *const *names)
{
    while (*names && strcmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

/* The converter gives some vectors a second axis, and llama-quantize drops a first one of 1. */
static void reshape(ps_tensor *tensor, const char *module)
{
    static const char *const vectors[] = {".ssm_a", ".ssm_d", ".ssm_norm", NULL};
    static const char *const rows[] = {".ffn_gate_inp_shexp", "token_types", "cls", "cls.output",
                                       NULL};
    if (tensor->rank == 2 && is_one_of(module, vectors)) {
        tensor->shape[0] *= tensor->shape[--tensor->rank];
    } else if (tensor->rank == 1 && is_one_of(module, rows) && strstr(tensor->name, ".weight")) {
        tensor->shape[tensor->rank++] = tensor->shape[0];
        tensor->shape[0] = 1;
    }
}

/* The file has row i of a head's first half at 2i, and that of its second half at 2i + 1. */
static ps_row_walk unpair_rows(int32_t head_size)
{
    return (ps_row_walk){0, {head_size / 2, 2}, {2, 1, head_size}};
}

/* `name` is the tensor's own, or the one that this piece of it would have on its own. */
static void add(ps_translation *model, ps_tensor tensor, const char *name)
{
    static const char *const paired[] = {".attn_q", ".attn_k", NULL};
    ps_error *error = model->metadata.error;
    ps_name renamed;
    const ps_tensor_rename *rule = convert(model->architecture, name, false, &renamed);
    if (rule) {
        reshape(&tensor, rule->own);
        if (model->architecture->pairs_rows && is_one_of(rule->own, paired))
            tensor.walk = unpair_rows(model->head_size);
        ps_translate_name(model, tensor.name, renamed.text);
        tensor.name = renamed.text;
    }
    if (error->code == PS_OK)
        ps_checkpoint_add(model->checkpoint, tensor, error);
}

/* A module that has the rows of others, one after another. In a stack, each matrix does. */
typedef struct {
    const char *own;
    struct {
        const char *name;
        int32_t rows;
    } pieces[3];
} joined;

/* False unless the tensor is that module's, with the rows of its pieces. */
static bool add_pieces(ps_translation *model, ps_tensor tensor, const joined *module)
{
    ps_name layer = {""};
    const char *suffix = replace_start(tensor.name, module->own, "blk.#.", &layer);
    const int32_t axis = tensor.rank == 3;
    int64_t n_rows = 0;
    for (size_t i = 0; i < PS_COUNT(module->pieces); i++)
        n_rows += module->pieces[i].rows;
    if (!suffix || n_rows == 0 || tensor.shape[axis] != n_rows)
        return false;
    int32_t first = 0;
    for (size_t i = 0; i < PS_COUNT(module->pieces) && module->pieces[i].name; i++) {
        ps_tensor piece = tensor;
        piece.shape[axis] = module->pieces[i].rows;
        if (axis)
            piece.walk = ps_walk_runs(first, module->pieces[i].rows, (int32_t)n_rows);
        else
            piece.offset += tensor.size / n_rows * first;
        add(model, piece,
            ps_family_name("%s%s.%s", layer.text, module->pieces[i].name, suffix).text);
        first += module->pieces[i].rows;
    }
    return true;
}

/* A key of the config, or 0 where the family will refuse it. */
static int32_t size_of(const ps_translation *model, const char *key, int32_t fallback, int32_t most)
{
    json_object *value = ps_json_get(model->config, key);
    const int32_t size = value ? json_object_get_int(value) : fallback;
    return size >= 0 && size <= most ? size : 0;
}

/* Whether a tensor is in a layer of Qwen3-Next's attention. Its queries have gates among their
 * rows, and its attn_qkv isn't the delta net's. */
static bool is_in_gated_attention(const ps_translation *model, const char *name)
{
    ps_name number = {""};
    json_object *types = ps_json_get(model->config, "layer_types");
    if (!model->architecture->gates_attention || !replace_start(name, "blk.#.", "#", &number))
        return false;
    return strcmp(ps_family_word(types, strtoul(number.text, NULL, 10)), "full_attention") == 0;
}

/* A module that the family takes whole is not split. */
static void add_whole_or_pieces(ps_translation *model, ps_tensor tensor)
{
    const int32_t head_size = PS_MIN(model->head_size, PS_MAX_HEAD_SIZE);
    const int32_t n_heads = size_of(model, "num_attention_heads", 0, PS_MAX_HEADS);
    const bool is_gated = is_in_gated_attention(model, tensor.name);
    const int32_t queries = (1 + is_gated) * n_heads * head_size;
    const int32_t kv = size_of(model, "num_key_value_heads", n_heads, PS_MAX_HEADS) * head_size;
    const int32_t inner = tensor.rank == 3 ? (int32_t)(tensor.shape[1] / 2) : 0;
    const int32_t n_values = size_of(model, "linear_num_value_heads", 0, PS_MAX_HEADS);
    const int32_t values = n_values * size_of(model, "linear_value_head_dim", 0, PS_MAX_HEAD_SIZE);
    const int32_t keys = size_of(model, "linear_num_key_heads", 0, PS_MAX_HEADS) *
                         size_of(model, "linear_key_head_dim", 0, PS_MAX_STATE_SIZE);
    const joined modules[] = {
        {"blk.#.attn_qkv.", {{"attn_q", queries}, {"attn_k", kv}, {"attn_v", kv}}},
        {"blk.#.ffn_gate_up_exps.", {{"ffn_gate_exps", inner}, {"ffn_up_exps", inner}}},
        {"blk.#.attn_qkv_gate.", {{"attn_qkv", 2 * keys + values}, {"attn_gate", values}}},
        {"blk.#.ssm_beta_alpha.", {{"ssm_beta", n_values}, {"ssm_alpha", n_values}}},
    };
    ps_name unused;
    const bool is_whole = !is_gated && convert(model->architecture, tensor.name, false, &unused);
    for (size_t i = 0; !is_whole && i < PS_COUNT(modules); i++)
        if (add_pieces(model, tensor, &modules[i]))
            return;
    add(model, tensor, tensor.name);
}

/* A family knows an MLP's layout by its up matrix, and would ask for that of another format. */
static void require_up_matrices(const ps_translation *model)
{
    static const char *const kinds[] = {"", "_exps", "_shexp"};
    ps_error *error = model->metadata.error;
    for (int32_t layer = 0; layer <= model->n_layers; layer++)
        for (size_t i = 0; i < PS_COUNT(kinds) && error->code == PS_OK; i++)
            if (ps_translate_find(model, "blk.%d.ffn_down%s.weight", layer, kinds[i]) &&
                !ps_translate_find(model, "blk.%d.ffn_up%s.weight", layer, kinds[i]) &&
                !ps_translate_find(model, "blk.%d.ffn_gate_up%s.weight", layer, kinds[i]))
                ps_error_set(error, PS_ERROR_FORMAT, "%s: tensor blk.%d.ffn_up%s.weight is missing",
                             model->metadata.path, layer, kinds[i]);
}

void ps_translate_tensors(ps_translation *model)
{
    require_up_matrices(model);
    ps_checkpoint *checkpoint = model->checkpoint;
    ps_error *error = model->metadata.error;
    ps_tensor *stored = checkpoint->tensors;
    const size_t count = checkpoint->n_tensors;
    checkpoint->tensors = NULL;
    checkpoint->n_tensors = checkpoint->tensors_capacity = 0;
    for (size_t i = 0; i < count && error->code == PS_OK; i++)
        if (!model->dropped[i])
            add_whole_or_pieces(model, stored[i]);
    free(stored);
    if (error->code == PS_OK && ps_checkpoint_sort(checkpoint, error) != PS_OK)
        ps_translation_reword(model, error);
}
