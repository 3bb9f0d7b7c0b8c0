#include "text/schema/keywords.h"

#include <math.h>

typedef enum {
    SCHEMA, /* checked when it is expanded */
    SCHEMAS,
    MEMBERS,
    NAMES,
    LIST,
    TEXT,
    COUNT,
    NUMBER,
    NUMBER_OR_FLAG,
    FLAG,
    UNSUPPORTED,
} value_kind;

static const char *const expected[] = {
    [SCHEMAS] = "a list of schemas",
    [MEMBERS] = "an object",
    [NAMES] = "a list of strings",
    [LIST] = "a list",
    [TEXT] = "a string",
    [COUNT] = "a whole number, 0 or more",
    [NUMBER] = "a number",
    [NUMBER_OR_FLAG] = "a number",
    [FLAG] = "true or false",
};

/* Any other key is an annotation, apart from "type" and "const". */
static const struct {
    const char *name;
    value_kind kind;
    unsigned about;
    const char *harmless; /* the value with which an unsupported keyword is still enforced */
} keywords[] = {
    {"$ref", TEXT, 0, NULL},
    {"allOf", SCHEMAS, 0, NULL},
    {"anyOf", SCHEMAS, 0, NULL},
    {"oneOf", SCHEMAS, 0, NULL},
    {"enum", LIST, 0, NULL},
    {"nullable", FLAG, 0, NULL},
    {"not", UNSUPPORTED, 0, "{}"},
    {"if", UNSUPPORTED, 0, NULL},
    {"$dynamicRef", UNSUPPORTED, 0, NULL},
    {"$recursiveRef", UNSUPPORTED, 0, NULL},

    {"minimum", NUMBER, PS_TYPE_NUMBER, NULL},
    {"maximum", NUMBER, PS_TYPE_NUMBER, NULL},
    {"exclusiveMinimum", NUMBER_OR_FLAG, PS_TYPE_NUMBER, NULL},
    {"exclusiveMaximum", NUMBER_OR_FLAG, PS_TYPE_NUMBER, NULL},
    {"multipleOf", UNSUPPORTED, PS_TYPE_NUMBER, "1"},

    {"minLength", COUNT, PS_TYPE_STRING, NULL},
    {"maxLength", COUNT, PS_TYPE_STRING, NULL},
    {"pattern", TEXT, PS_TYPE_STRING, NULL},
    {"format", TEXT, PS_TYPE_STRING, NULL},

    {"items", SCHEMA, PS_TYPE_ARRAY, NULL},
    {"prefixItems", LIST, PS_TYPE_ARRAY, NULL},
    {"additionalItems", SCHEMA, PS_TYPE_ARRAY, NULL},
    {"minItems", COUNT, PS_TYPE_ARRAY, NULL},
    {"maxItems", COUNT, PS_TYPE_ARRAY, NULL},
    {"uniqueItems", UNSUPPORTED, PS_TYPE_ARRAY, "false"},
    {"contains", UNSUPPORTED, PS_TYPE_ARRAY, NULL},
    {"unevaluatedItems", UNSUPPORTED, PS_TYPE_ARRAY, "true"},

    {"properties", MEMBERS, PS_TYPE_OBJECT, NULL},
    {"required", NAMES, PS_TYPE_OBJECT, NULL},
    {"additionalProperties", SCHEMA, PS_TYPE_OBJECT, NULL},
    {"propertyNames", SCHEMA, PS_TYPE_OBJECT, NULL},
    {"minProperties", COUNT, PS_TYPE_OBJECT, NULL},
    {"maxProperties", COUNT, PS_TYPE_OBJECT, NULL},
    {"patternProperties", UNSUPPORTED, PS_TYPE_OBJECT, "{}"},
    {"dependencies", UNSUPPORTED, PS_TYPE_OBJECT, "{}"},
    {"dependentRequired", UNSUPPORTED, PS_TYPE_OBJECT, "{}"},
    {"dependentSchemas", UNSUPPORTED, PS_TYPE_OBJECT, "{}"},
    {"unevaluatedProperties", UNSUPPORTED, PS_TYPE_OBJECT, "true"},
};

ps_slice ps_schema_string(json_object *string)
{
    return (ps_slice){json_object_get_string(string), (size_t)json_object_get_string_len(string)};
}

unsigned ps_schema_type_of(json_object *value)
{
    static const unsigned types[] = {
        [json_type_null] = PS_TYPE_NULL,       [json_type_boolean] = PS_TYPE_BOOLEAN,
        [json_type_double] = PS_TYPE_FRACTION, [json_type_int] = PS_TYPE_INTEGER,
        [json_type_string] = PS_TYPE_STRING,   [json_type_array] = PS_TYPE_ARRAY,
        [json_type_object] = PS_TYPE_OBJECT,
    };
    const unsigned type = types[json_object_get_type(value)];
    const double number = type == PS_TYPE_FRACTION ? json_object_get_double(value) : 0.5;
    return number == floor(number) ? PS_TYPE_INTEGER : type;
}

static bool is_utf8(ps_slice text)
{
    return ps_utf8_valid_size(text) == text.size;
}

static bool is_text(json_object *value)
{
    return ps_schema_type_of(value) == PS_TYPE_STRING && is_utf8(ps_schema_string(value));
}

static bool has_kind(json_object *value, value_kind kind)
{
    const unsigned type = ps_schema_type_of(value);
    switch (kind) {
    case SCHEMAS:
        return ps_json_length(value) > 0;
    case MEMBERS:
        return type == PS_TYPE_OBJECT;
    case NAMES:
        for (size_t i = 0; i < ps_json_length(value); i++)
            if (!is_text(json_object_array_get_idx(value, i)))
                return false;
        return type == PS_TYPE_ARRAY;
    case LIST:
        return type == PS_TYPE_ARRAY;
    case TEXT:
        return is_text(value);
    case COUNT:
        return type == PS_TYPE_INTEGER && json_object_get_double(value) >= 0;
    case NUMBER:
        return type & PS_TYPE_NUMBER && !isnan(json_object_get_double(value));
    case NUMBER_OR_FLAG:
        return type == PS_TYPE_BOOLEAN || has_kind(value, NUMBER);
    case FLAG:
        return type == PS_TYPE_BOOLEAN;
    default:
        return true;
    }
}

const char *ps_schema_spelling(ps_schema_context *context, json_object *value)
{
    const char *text = ps_json_text(value);
    if (!*text)
        ps_schema_fail_memory(context);
    return text;
}

static bool is_harmless(ps_schema_context *context, json_object *value, const char *harmless)
{
    if (!harmless)
        return false;
    if (json_object_is_type(value, json_type_object))
        return !strcmp(harmless, "{}") && !json_object_object_length(value);
    return ps_schema_type_of(value) & (PS_TYPE_BOOLEAN | PS_TYPE_INTEGER) &&
           !strcmp(ps_schema_spelling(context, value), harmless);
}

static unsigned read_type_name(ps_schema_context *context, const ps_schema_node *schema,
                               json_object *name)
{
    static const struct {
        const char *name;
        unsigned type;
    } types[] = {
        {"null", PS_TYPE_NULL},     {"boolean", PS_TYPE_BOOLEAN}, {"integer", PS_TYPE_INTEGER},
        {"number", PS_TYPE_NUMBER}, {"string", PS_TYPE_STRING},   {"array", PS_TYPE_ARRAY},
        {"object", PS_TYPE_OBJECT},
    };
    for (size_t i = 0; i < PS_COUNT(types); i++)
        if (is_text(name) && !strcmp(json_object_get_string(name), types[i].name))
            return types[i].type;
    ps_schema_refuse(context, schema,
                     "\"type\" must be null, boolean, integer, number, string, array or object, "
                     "or a list of them");
}

static unsigned read_type(ps_schema_context *context, const ps_schema_node *schema,
                          json_object *type)
{
    unsigned types = json_object_get_boolean(ps_json_get(schema->json, "nullable")) * PS_TYPE_NULL;
    for (size_t i = 0; i < ps_json_length(type); i++)
        types |= read_type_name(context, schema, json_object_array_get_idx(type, i));
    return ps_json_length(type) ? types : types | read_type_name(context, schema, type);
}

/* Whether the value can be written out as it was meant. json-c clamps integers to 64 bits, and
 * reads some numbers that JSON doesn't have. */
static bool is_writable(ps_schema_context *context, json_object *value)
{
    if (json_object_is_type(value, json_type_object)) {
        json_object_object_foreach(value, key, member)
        {
            if (!is_utf8(ps_slice_of(key)) || !is_writable(context, member))
                return false;
        }
    }
    for (size_t i = 0; i < ps_json_length(value); i++)
        if (!is_writable(context, json_object_array_get_idx(value, i)))
            return false;
    if (json_object_is_type(value, json_type_int))
        return json_object_get_int64(value) != INT64_MIN &&
               json_object_get_uint64(value) != UINT64_MAX;
    if (!json_object_is_type(value, json_type_double))
        return !json_object_is_type(value, json_type_string) || is_text(value);
    const char *text = ps_schema_spelling(context, value), *whole = text + (*text == '-');
    const size_t n_whole = strspn(whole, "0123456789");
    return isfinite(json_object_get_double(value)) && n_whole && (*whole != '0' || n_whole == 1) &&
           (whole[n_whole] != '.' || strspn(whole + n_whole + 1, "0123456789")) &&
           strspn(text + strlen(text) - 1, "0123456789");
}

static unsigned read_literal(ps_schema_context *context, const ps_schema_node *schema,
                             const char *keyword, json_object *value)
{
    if (!is_writable(context, value))
        ps_schema_refuse(context, schema,
                         "\"%s\" has a number that is malformed or past 64 bits, or invalid UTF-8",
                         keyword);
    return ps_schema_type_of(value);
}

static ps_schema_types read_stated_types(ps_schema_context *context, const ps_schema_node *schema)
{
    json_object *type = ps_json_get(schema->json, "type");
    json_object *values = ps_json_get(schema->json, "enum"), *constant;
    const bool is_constant = json_object_object_get_ex(schema->json, "const", &constant);
    unsigned allowed = values ? 0 : PS_TYPE_ANY;
    for (size_t i = 0; i < ps_json_length(values); i++)
        allowed |= read_literal(context, schema, "enum", json_object_array_get_idx(values, i));
    if (is_constant)
        allowed &= read_literal(context, schema, "const", constant);
    if (type)
        allowed &= read_type(context, schema, type);
    return (ps_schema_types){.allowed = allowed, .is_stated = type || values || is_constant};
}

ps_schema_types ps_schema_read_keywords(ps_schema_context *context, const ps_schema_node *schema)
{
    if (json_object_is_type(schema->json, json_type_boolean))
        return (ps_schema_types){.allowed = json_object_get_boolean(schema->json) * PS_TYPE_ANY};
    if (!json_object_is_type(schema->json, json_type_object))
        ps_schema_refuse(context, schema, "a schema must be an object, true or false");
    ps_schema_spend(context, 4 * PS_COUNT(keywords));
    ps_schema_types types = read_stated_types(context, schema);
    for (size_t i = 0; i < PS_COUNT(keywords); i++) {
        json_object *value = ps_json_get(schema->json, keywords[i].name);
        if (!value)
            continue;
        if (keywords[i].kind == UNSUPPORTED && !is_harmless(context, value, keywords[i].harmless))
            ps_schema_refuse(context, schema, "\"%s\" is not supported", keywords[i].name);
        if (!has_kind(value, keywords[i].kind))
            ps_schema_refuse(context, schema, "\"%s\" must be %s", keywords[i].name,
                             expected[keywords[i].kind]);
        types.implied |= keywords[i].about;
    }
    if (ps_json_get(schema->json, "prefixItems") &&
        json_object_is_type(ps_json_get(schema->json, "items"), json_type_array))
        ps_schema_refuse(context, schema, "\"items\" can't be a list beside \"prefixItems\"");
    if (ps_json_get(schema->json, "not"))
        types.allowed = 0;
    if (ps_json_get(schema->json, "multipleOf"))
        types.allowed &= ~PS_TYPE_FRACTION;
    return types;
}
