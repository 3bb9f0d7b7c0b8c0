#include "server/sampler_options.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "engine/request.h"
#include "server/json_writer.h"

enum { MAX_BIASES = 1 << 20 };

/* ---- Numbers ---- */

typedef struct {
    const char *name;
    size_t offset;
    double min, max;
    bool is_whole; /* an int32_t, which saturates; else a float */
} number_field;

#define FIELD(member) #member, offsetof(ps_sampling, member)

static const number_field numbers[] = {
    {FIELD(temperature), 0, FLT_MAX, false},
    {FIELD(top_k), INT32_MIN, INT32_MAX, true},
    {FIELD(top_p), 0, 1, false},
    {FIELD(min_p), 0, 1, false},
    {FIELD(typical_p), 0, 1, false},
    {FIELD(top_n_sigma), -FLT_MAX, FLT_MAX, false},
    {FIELD(xtc_probability), 0, 1, false},
    {FIELD(xtc_threshold), 0, 1, false},
    {FIELD(repeat_penalty), FLT_MIN, FLT_MAX, false},
    {FIELD(repeat_last_n), -1, INT32_MAX, true},
    {FIELD(frequency_penalty), -FLT_MAX, FLT_MAX, false},
    {FIELD(presence_penalty), -FLT_MAX, FLT_MAX, false},
    {FIELD(dry_multiplier), 0, FLT_MAX, false},
    {FIELD(dry_base), 0, FLT_MAX, false},
    {FIELD(dry_allowed_length), 0, INT32_MAX, true},
    {FIELD(dry_penalty_last_n), -1, INT32_MAX, true},
};

static void read_number(const ps_field *body, const number_field *number, ps_sampling *sampling)
{
    const ps_field field = ps_field_member(body, number->name);
    void *member = (char *)sampling + number->offset;
    if (!number->is_whole)
        ps_field_real(&field, NULL, number->min, number->max, member);
    else if (ps_field_saturated(&field, NULL, member) && *(int32_t *)member < number->min)
        ps_field_fail(&field, "must be %g or more", number->min);
}

/* Any 64 bits, signed or not. As in llama-server, -1 asks for a random one. */
static void read_seed(const ps_field *body, ps_sampling *sampling)
{
    const ps_field seed = ps_field_member(body, "seed");
    int32_t nearest;
    if (!ps_field_saturated(&seed, NULL, &nearest))
        return;
    if (nearest == -1)
        sampling->seed = ps_system_random();
    else if (ps_field_is(&seed, json_type_double) &&
             fabs(json_object_get_double(seed.value)) >= 0x1p63)
        ps_field_fail(&seed, "must fit in 64 bits");
    else
        sampling->seed = nearest < 0 ? (uint64_t)json_object_get_int64(seed.value)
                                     : json_object_get_uint64(seed.value);
}

void ps_sampler_options_write(ps_buffer *out, const ps_sampling *sampling)
{
    for (size_t i = 0; i < PS_COUNT(numbers); i++) {
        const void *member = (const char *)sampling + numbers[i].offset;
        if (numbers[i].is_whole)
            ps_write_integer(out, numbers[i].name, *(const int32_t *)member);
        else
            ps_write_real(out, numbers[i].name, *(const float *)member);
    }
    ps_write_boolean(out, "temperature_first", sampling->temperature_first);
    ps_write_integer(out, "seed", (int64_t)sampling->seed);
}

/* ---- llama-server's list of stages ---- */

enum { PENALTIES, DRY, TOP_N_SIGMA, TOP_K, TYPICAL, TOP_P, MIN_P, XTC, TEMPERATURE, N_STAGES };

static const char *const stage_names[] = {"penalties",   "dry",   "top_n_sigma", "top_k",
                                          "typ_p",       "top_p", "min_p",       "xtc",
                                          "temperature", NULL};
static const char stage_letters[] = "edskypmxt";

/* Returns whether the stage was on. */
static bool turn_off(ps_sampling *sampling, int stage)
{
    const ps_sampling was = *sampling;
    switch (stage) {
    case PENALTIES:
        sampling->repeat_last_n = 0;
        return was.repeat_last_n != 0 &&
               (was.repeat_penalty != 1 || was.frequency_penalty != 0 || was.presence_penalty != 0);
    case DRY:
        sampling->dry_multiplier = 0;
        return was.dry_multiplier > 0;
    case TOP_N_SIGMA:
        sampling->top_n_sigma = 0;
        return was.top_n_sigma > 0;
    case TOP_K:
        sampling->top_k = 0;
        return was.top_k > 0;
    case TYPICAL:
        sampling->typical_p = 1;
        return was.typical_p < 1;
    case TOP_P:
        sampling->top_p = 1;
        return was.top_p < 1;
    case MIN_P:
        sampling->min_p = 0;
        return was.min_p > 0;
    case XTC:
        sampling->xtc_probability = 0;
        return was.xtc_probability > 0;
    default:
        sampling->temperature = 1;
        return was.temperature != 1;
    }
}

/* `samplers` is a list of names, or a string with a letter for each stage. */
static bool read_stage(const ps_field *samplers, size_t index, int *stage)
{
    if (ps_field_is(samplers, json_type_string)) {
        const char *letter = strchr(stage_letters, json_object_get_string(samplers->value)[index]);
        *stage = letter ? (int)(letter - stage_letters) : 0;
        return letter || ps_field_fail(samplers, "must have only the letters %s", stage_letters);
    }
    const ps_field name = ps_field_item(samplers, index);
    return ps_field_require(&name) && ps_field_choice(&name, NULL, stage_names, stage);
}

/* Stages that are left out are off. Those that are on must stand in one of the two orders. */
static void read_stages(const ps_field *samplers, ps_sampling *sampling)
{
    const size_t count = ps_field_is(samplers, json_type_string)
                             ? strlen(json_object_get_string(samplers->value))
                             : ps_field_length(samplers);
    bool is_listed[N_STAGES] = {false};
    int previous = -1, stage = 0;
    sampling->temperature_first = false;
    for (size_t i = 0; i < count && read_stage(samplers, i, &stage); i++) {
        const bool is_repeated = is_listed[stage];
        is_listed[stage] = true;
        ps_sampling scratch = *sampling;
        if (!turn_off(&scratch, stage))
            continue;
        if (stage == TEMPERATURE && previous <= DRY) {
            sampling->temperature_first = true;
            stage = DRY; /* only the cuts may follow */
        } else if (stage <= previous) {
            ps_field_fail(samplers, "is not supported in this order: \"%s\" comes too late",
                          stage_names[stage]);
        }
        if (is_repeated)
            ps_field_fail(samplers, "must not repeat a stage");
        previous = stage;
    }
    for (stage = 0; stage < N_STAGES; stage++)
        if (!is_listed[stage])
            turn_off(sampling, stage);
}

/* ---- Biases and breakers ---- */

typedef struct {
    const ps_engine *engine;
    ps_buffer list; /* of ps_logit_bias */
} bias_reader;

/* A number, or false for a ban. */
static bool read_bias(const ps_field *field, float *bias)
{
    *bias = -INFINITY;
    if (ps_field_is(field, json_type_boolean) && !json_object_get_boolean(field->value))
        return true;
    return ps_field_require(field) && ps_field_real(field, NULL, -FLT_MAX, FLT_MAX, bias);
}

static void add_bias(bias_reader *reader, const ps_field *field, long token, float bias)
{
    const int32_t vocab_size = ps_engine_vocab_size(reader->engine);
    if (token < 0 || token >= vocab_size)
        ps_field_fail(field, "names token %ld, but the model's ids are 0 to %d", token,
                      vocab_size - 1);
    else if (reader->list.size == MAX_BIASES * sizeof(ps_logit_bias))
        ps_field_fail(field, "is beyond the limit of %d biases", MAX_BIASES);
    else
        ps_buffer_append(&reader->list, &(ps_logit_bias){(int32_t)token, bias},
                         sizeof(ps_logit_bias));
}

/* Each of the text's tokens gets the bias. */
static void add_text_bias(bias_reader *reader, const ps_field *field, ps_text text, float bias)
{
    ps_buffer encoded = {0};
    ps_field_encode(field, reader->engine, text, /*add_special=*/false, &encoded);
    const int32_t *ids = (const int32_t *)encoded.data;
    for (size_t i = 0; i < encoded.size / sizeof *ids; i++)
        add_bias(reader, field, ids[i], bias);
    ps_buffer_free(&encoded);
}

/* {"ID or text": BIAS} */
static void read_bias_map(bias_reader *reader, const ps_field *map)
{
    for (struct lh_entry *entry = lh_table_head(json_object_get_object(map->value)); entry;
         entry = lh_entry_next(entry)) {
        const char *key = lh_entry_k(entry);
        const ps_field value = ps_field_member(map, key);
        float bias;
        if (!read_bias(&value, &bias))
            return;
        char *end;
        const long token = strtol(key, &end, 10);
        if (*key && strchr("-0123456789", *key) && !*end)
            add_bias(reader, map, token, bias);
        else
            add_text_bias(reader, map, (ps_text){key, strlen(key)}, bias);
    }
}

/* [ID or "text", BIAS] */
static void read_bias_pair(bias_reader *reader, const ps_field *pair)
{
    const ps_field token = ps_field_item(pair, 0), value = ps_field_item(pair, 1);
    float bias;
    ps_text text;
    int32_t id;
    if (ps_json_length(pair->value) != 2)
        ps_field_fail(pair, "must be a token and its bias, as in [15, -1.5]");
    if (!ps_field_require(&token) || !read_bias(&value, &bias))
        return;
    if (ps_field_is(&token, json_type_string) && ps_field_text(&token, NULL, &text))
        add_text_bias(reader, pair, text, bias);
    else if (ps_field_saturated(&token, NULL, &id))
        add_bias(reader, pair, id, bias);
}

/* They add to the server's own. */
static void read_biases(const ps_field *biases, const ps_service *service, ps_task *task)
{
    bias_reader reader = {.engine = service->engine};
    ps_request *request = &task->request;
    ps_buffer_append(&reader.list, request->biases, request->n_biases * sizeof *request->biases);
    if (ps_field_is(biases, json_type_object))
        read_bias_map(&reader, biases);
    else
        for (size_t i = 0; i < ps_field_length(biases); i++) {
            const ps_field pair = ps_field_item(biases, i);
            read_bias_pair(&reader, &pair);
        }
    void *copy = reader.list.failed
                     ? NULL
                     : ps_arena_copy(&task->memory, reader.list.data, reader.list.size);
    request->biases = ps_field_allocated(biases, copy);
    request->n_biases = copy ? reader.list.size / sizeof *request->biases : 0;
    ps_buffer_free(&reader.list);
}

static void read_breakers(const ps_field *list, ps_task *task)
{
    const size_t count = ps_field_length(list);
    if (count > PS_MAX_DRY_BREAKERS) {
        ps_field_fail(list, "must have at most %d strings", PS_MAX_DRY_BREAKERS);
        return;
    }
    const char **breakers =
        ps_field_allocated(list, ps_arena_alloc(&task->memory, count, sizeof *breakers));
    for (size_t i = 0; breakers && i < count; i++) {
        const ps_field item = ps_field_item(list, i);
        if (ps_field_require(&item) && ps_field_string(&item, NULL, &breakers[i]) &&
            (!*breakers[i] || strlen(breakers[i]) > PS_MAX_DRY_BREAKER_BYTES))
            ps_field_fail(&item, "must have 1 to %d bytes", PS_MAX_DRY_BREAKER_BYTES);
    }
    task->request.dry_breakers = breakers;
    task->request.n_dry_breakers = count;
}

void ps_sampler_options_read(const ps_field *body, const ps_service *service, ps_task *task)
{
    ps_sampling *sampling = &task->request.sampling;
    /* vLLM's name for the repeat penalty, which there looks at the whole context */
    if (ps_field_real(body, "repetition_penalty", FLT_MIN, FLT_MAX, &sampling->repeat_penalty) &&
        sampling->repeat_penalty != 1)
        sampling->repeat_last_n = -1;
    for (size_t i = 0; i < PS_COUNT(numbers); i++)
        read_number(body, &numbers[i], sampling);
    ps_field_boolean(body, "temperature_first", &sampling->temperature_first);
    read_seed(body, sampling);

    const ps_field samplers = ps_field_member(body, "samplers");
    if (samplers.value)
        read_stages(&samplers, sampling);
    const ps_field biases = ps_field_member(body, "logit_bias");
    if (biases.value)
        read_biases(&biases, service, task);
    const ps_field breakers = ps_field_member(body, "dry_sequence_breakers");
    if (breakers.value)
        read_breakers(&breakers, task);
}
