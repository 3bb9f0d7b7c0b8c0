/* The targets that read files: checkpoints, tokenizers and kernel traces. */
#include "format/gguf.h"
#include "format/safetensors.h"
#include "fuzz.h"
#include "measure/profile/profile.h"

/* ---- Tokenizers ---- */

static void decode(const ps_tokenizer *tokenizer, const int32_t *ids, size_t n_ids, bool continues)
{
    ps_detokenizer *detokenizer = ps_detokenizer_create(tokenizer, continues, continues);
    ps_buffer text = {0};
    REQUIRE(detokenizer);
    for (size_t i = 0; i <= n_ids; i++) {
        ps_buffer_truncate(&text, 0);
        if (i < n_ids)
            ps_detokenizer_push(detokenizer, ids[i], &text);
        else
            ps_detokenizer_finish(detokenizer, &text);
        REQUIRE(fuzz_is_utf8(ps_slice_of_buffer(&text)));
    }
    ps_buffer_free(&text);
    ps_detokenizer_destroy(detokenizer);
}

static bool use_tokenizer(const char *path, ps_slice text)
{
    enum { N_FIRST_IDS = 32, MAX_PAIR_IDS = 9 };
    ps_tokenizer *tokenizer;
    ps_error error;
    if (!fuzz_took(ps_tokenizer_load(path, &tokenizer, &error), &error))
        return false;
    int32_t *ids, first_ids[N_FIRST_IDS];
    size_t n_ids;
    const bool was_taken = fuzz_took(
        ps_tokenizer_encode(tokenizer, text.data, text.size, true, &ids, &n_ids, &error), &error);
    for (size_t i = 0; i < n_ids; i++)
        REQUIRE(ids[i] >= 0 && ids[i] < ps_tokenizer_size(tokenizer));
    decode(tokenizer, ids, n_ids, false);
    free(ids);

    ps_segments pair;
    if (fuzz_took(ps_tokenizer_encode_segments(tokenizer, text.data, text.size, "a b", 3,
                                               MAX_PAIR_IDS, &pair, &error),
                  &error))
        REQUIRE(pair.n_ids <= MAX_PAIR_IDS && pair.second_at <= pair.n_ids);
    free(pair.ids);

    ps_buffer bytes = {0};
    for (int32_t id = 0; id < N_FIRST_IDS; id++) {
        first_ids[id] = id;
        ps_tokenizer_token_bytes(tokenizer, id, &bytes);
    }
    decode(tokenizer, first_ids, N_FIRST_IDS, true);
    ps_buffer_free(&bytes);
    ps_tokenizer_destroy(tokenizer);
    return was_taken;
}

bool fuzz_tokenizer(const ps_slice *parts)
{
    fuzz_write("tokenizer.json", parts[0]);
    return use_tokenizer(fuzz_folder(), parts[1]);
}

/* ---- Checkpoints ---- */

/* Every tensor of a checkpoint that opened lies in its file. */
static void read_and_destroy(ps_checkpoint *checkpoint, size_t file_size)
{
    size_t count;
    const ps_tensor *tensors = ps_checkpoint_tensors(checkpoint, &count);
    ps_error error;
    for (const ps_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        REQUIRE(ps_checkpoint_find(checkpoint, tensor->name) == tensor);
        REQUIRE(tensor->size <= file_size && tensor->offset <= file_size - tensor->size);
        ps_float_type type;
        float last;
        if (tensor->size && ps_tensor_float_type(tensor, &type))
            REQUIRE_OK(ps_tensor_read_floats(
                tensor, tensor->size / ps_dtype_bytes(tensor->dtype) - 1, 1, &last, &error));
    }
    ps_checkpoint_destroy(checkpoint);
}

bool fuzz_safetensors(const ps_slice *parts)
{
    const uint64_t header_size = parts[0].size;
    ps_buffer file = {0};
    ps_buffer_append(&file, &header_size, parts[1].data ? sizeof header_size : 0);
    ps_slice_append(&file, parts[0]);
    if (parts[1].data)
        ps_slice_append(&file, parts[1]);
    const ps_slice whole = ps_slice_of_buffer(&file), none = {0};
    fuzz_write("model.safetensors", parts[2].data ? none : whole);
    fuzz_write("shard", parts[2].data ? whole : none);
    fuzz_write("model.safetensors.index.json", parts[2]);

    ps_checkpoint *checkpoint;
    ps_error error;
    const bool was_taken =
        fuzz_took(ps_checkpoint_open(fuzz_folder(), &checkpoint, &error), &error);
    if (was_taken)
        read_and_destroy(checkpoint, file.size);
    ps_buffer_free(&file);
    return was_taken;
}

bool fuzz_gguf(const ps_slice *parts)
{
    const ps_path path = fuzz_write("model.gguf", parts[0]);
    ps_gguf *gguf;
    ps_error error;
    if (!fuzz_took(ps_gguf_open(path.text, &gguf, &error), &error))
        return false;
    ps_gguf_other_kind(gguf);
    ps_checkpoint *checkpoint;
    const bool has_tensors = fuzz_took(ps_gguf_open_tensors(gguf, &checkpoint, &error), &error);
    if (has_tensors)
        read_and_destroy(checkpoint, parts[0].size);
    ps_gguf_destroy(gguf);

    ps_chat_template *chat;
    if (fuzz_took(ps_chat_template_load(path.text, &chat, &error), &error))
        ps_chat_template_destroy(chat);
    const bool has_tokenizer = use_tokenizer(path.text, ps_slice_of("ab  ba<s> É 12\n"));
    return has_tensors || has_tokenizer;
}

/* ---- Traces ---- */

bool fuzz_trace(const ps_slice *parts)
{
    const ps_path trace = fuzz_write("trace.csv", parts[0]), run = fuzz_write("run.json", parts[1]);
    ps_profile profile = {0};
    ps_error error;
    const bool was_taken =
        fuzz_took(ps_profile_read_plain_run(run.text, &profile.plain, &error), &error) &&
        fuzz_took(ps_profile_import(trace.text, &profile, &error), &error);
    if (was_taken) {
        json_object *summary = ps_profile_summary(&profile);
        ps_buffer text = {0};
        fuzz_require_json(ps_slice_of(ps_json_text(summary)));
        ps_profile_write_perfetto(&profile, &text);
        fuzz_require_json(ps_slice_of_buffer(&text));
        ps_profile_write_page(&profile, summary, &text);
        ps_buffer_free(&text);
        json_object_put(summary);
    }
    ps_profile_release(&profile);
    return was_taken;
}
