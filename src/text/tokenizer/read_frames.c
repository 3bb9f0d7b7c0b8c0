/* tokenizer.json's post-processors, which put special tokens around a text and a pair of texts. */
#include "text/tokenizer/read_steps.h"
#include "text/tokenizer/steps.h"

static json_object *item_at(const json_object *array, size_t index)
{
    return index < ps_json_length(array) ? json_object_array_get_idx(array, index) : NULL;
}

static ps_status append_id(ps_buffer *ids, const json_object *value, ps_error *error)
{
    const bool is_number = json_object_is_type(value, json_type_int);
    return ps_frame_append(ids, is_number ? json_object_get_int64(value) : -1, error);
}

static ps_status append_special(ps_buffer *gap, const json_object *processor,
                                const json_object *item, ps_error *error)
{
    ps_slice name;
    PS_TRY(ps_tokenizer_read_text(item, "id", &name, error));
    const json_object *ids =
        ps_json_get(ps_json_get(ps_json_get(processor, "special_tokens"), name.data), "ids");
    if (!json_object_is_type(ids, json_type_array))
        return PS_FAIL(error, PS_ERROR_FORMAT, "\"special_tokens\" lacks \"%.*s\"",
                       PS_SLICE_SHOWN(name));
    for (size_t i = 0; i < ps_json_length(ids); i++)
        PS_TRY(append_id(gap, item_at(ids, i), error));
    return PS_OK;
}

static ps_status read_frame(const json_object *processor, const char *key, size_t n_wanted,
                            ps_frame *frame, ps_error *error)
{
    const json_object *items = ps_json_get(processor, key);
    size_t n_texts = 0;
    int last_type = 0;
    frame->is_one_segment = true;
    for (size_t i = 0; i < ps_json_length(items) && n_texts <= n_wanted; i++) {
        const json_object *text = ps_json_get(item_at(items, i), "Sequence");
        const json_object *item = text ? text : ps_json_get(item_at(items, i), "SpecialToken");
        const int type = json_object_get_int(ps_json_get(item, "type_id"));
        if (type == 1 && last_type == 0 && n_texts == 1 && n_wanted == 2) {
            frame->is_one_segment = false;
            frame->n_closing = frame->gaps[1].size / sizeof(int32_t);
        } else {
            frame->is_unusual |= type != last_type;
        }
        last_type = type;
        if (text) {
            const char *name = ps_json_get_string(text, "id");
            frame->is_unusual |= !name || strcmp(name, n_texts ? "B" : "A") != 0;
            n_texts++;
        } else {
            PS_TRY(append_special(&frame->gaps[n_texts], processor, item, error));
        }
    }
    frame->is_unusual |= n_texts != n_wanted;
    if (n_wanted == 1 && n_texts != 1) /* a pair's fault matters only once a pair is encoded */
        return PS_FAIL(error, PS_ERROR_FORMAT, "\"%s\" must be a list with one Sequence", key);
    return PS_OK;
}

ps_status ps_tokenizer_read_frames(ps_tokenizer *tokenizer, const json_object *processor,
                                   const char *type, ps_error *error)
{
    ps_frame *single = &tokenizer->single, *pair = &tokenizer->pair;
    if (!strcmp(type, "TemplateProcessing")) {
        PS_TRY(read_frame(processor, "single", 1, single, error));
        return read_frame(processor, "pair", 2, pair, error);
    }
    const bool is_roberta = !strcmp(type, "RobertaProcessing");
    if (!is_roberta && strcmp(type, "BertProcessing") != 0)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "this type is not supported");
    const json_object *start = item_at(ps_json_get(processor, "cls"), 1);
    const json_object *separator = item_at(ps_json_get(processor, "sep"), 1);
    PS_TRY(append_id(&single->gaps[0], start, error));
    PS_TRY(append_id(&single->gaps[1], separator, error));
    PS_TRY(append_id(&pair->gaps[0], start, error));
    for (int i = 0; i < 1 + is_roberta; i++)
        PS_TRY(append_id(&pair->gaps[1], separator, error));
    pair->is_one_segment = is_roberta;
    pair->n_closing = 1;
    return append_id(&pair->gaps[2], separator, error);
}
