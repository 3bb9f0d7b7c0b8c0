/* The target for the JSON reader, with json-c's own parser as the oracle. */
#include "fuzz.h"

/* Whether json-c takes the text too. It misreads some pairs of surrogates, so it gets none. */
static bool ask_json_c(ps_slice text, json_object **value)
{
    *value = NULL;
    if (fuzz_has(text, "\\ud") || fuzz_has(text, "\\uD"))
        return false;
    char *terminated = strndup(text.data, text.size);
    REQUIRE(terminated);
    enum json_tokener_error fault;
    *value = json_tokener_parse_verbose(terminated, &fault);
    free(terminated);
    return fault == json_tokener_success;
}

static void require_same(json_object *value, json_object *other)
{
    REQUIRE(!strcmp(ps_json_text(value), ps_json_text(other)));
    json_object_put(other);
}

bool fuzz_json(const ps_slice *parts)
{
    json_object *value, *other;
    ps_error error;
    if (!fuzz_took(ps_json_parse(parts[0].data, parts[0].size, &value, &error), &error)) {
        REQUIRE(!value);
        return false;
    }
    if (ask_json_c(parts[0], &other))
        require_same(value, other);
    const char *written = ps_json_text(value);
    REQUIRE_OK(ps_json_parse(written, strlen(written), &other, &error));
    require_same(value, other);
    json_object_put(value);
    return true;
}
