/* Translates JSON Schemas for the Python tests, a request on each line of standard input:
 *   {"schema": SCHEMA}, with "document" if that isn't the schema itself
 * Each gets one line: {"gbnf": ...}, whose first rule is "root", or {"error": ..., "code": ...}. */
#include <stdio.h>
#include <stdlib.h>

#include "text/schema.h"

static void answer(const char *line, size_t size)
{
    json_object *request, *reply = json_object_new_object();
    ps_buffer gbnf = {0};
    ps_error error;
    ps_status status = ps_json_parse(line, size, &request, &error);
    json_object *schema = ps_json_get(request, "schema");
    json_object *document = ps_json_get(request, "document");
    if (status == PS_OK)
        status = ps_schema_to_gbnf(schema, document ? document : schema, "root", &gbnf, &error);
    if (status == PS_OK) {
        json_object_object_add(reply, "gbnf", json_object_new_string(gbnf.data));
    } else {
        json_object_object_add(reply, "error", json_object_new_string(error.message));
        json_object_object_add(reply, "code", json_object_new_int(status));
    }
    puts(ps_json_text(reply));
    fflush(stdout);
    json_object_put(request);
    json_object_put(reply);
    ps_buffer_free(&gbnf);
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;)
        answer(line, (size_t)size - 1);
    free(line);
    return 0;
}
