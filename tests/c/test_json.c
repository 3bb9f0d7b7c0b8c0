/* The JSON reader, with json-c's own parser as the oracle. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/json_edit.h"
#include "base/json_reader.h"
#include "base/memory.h"

/* From a copy without a terminator, so that a sanitizer sees any read past the end. */
static ps_status parse(const char *text, size_t size, json_object **value, ps_error *error)
{
    char *copy = malloc(size + !size);
    assert_non_null(copy);
    memcpy(copy, text, size); // NOLINT(clang-analyzer-core.NonNullParamChecker)
    const ps_status status = ps_json_parse(copy, size, value, error);
    free(copy);
    return status;
}

static const char EVERY_KIND[] =
    "{ \"a\" : [1, -0, 1.50, -2E+3, 1e999, 9223372036854775807, 18446744073709551615],\r\n"
    "\t\"\": {\"b\": [[], {}, null, true, false]}, \"a\\u00e9\": [NaN, Infinity, -Infinity],"
    "\"s\": \"\\\"\\\\\\/\\b\\f\\n\\r\\t \\u0000 \\u20AC \\ud83d\\ude00 語\", \"d\": 1, \"d\": "
    "\"\","
    "\"6\": 6, \"7\": 7, \"8\": 8, \"9\": 9, \"10\": 10, \"11\": 11, \"12\": 12, \"13\": 13}";

static void values_and_their_copies_are_json_cs(void **state)
{
    (void)state;
    json_object *value, *expected = json_tokener_parse(EVERY_KIND);
    ps_error error;
    assert_non_null(expected);
    assert_int_equal(parse(EVERY_KIND, strlen(EVERY_KIND), &value, &error), PS_OK);
    json_object *copy = ps_json_copy(value);
    assert_string_equal(ps_json_text(value), ps_json_text(expected));
    assert_true(json_object_equal(ps_json_get(value, "a"), ps_json_get(expected, "a")));
    json_object_put(value);
    assert_string_equal(ps_json_text(copy), ps_json_text(expected));
    json_object_put(copy);
    json_object_put(expected);
}

static void a_text_that_is_cut_short_is_refused(void **state)
{
    (void)state;
    for (size_t size = 0; size < strlen(EVERY_KIND); size++) {
        json_object *value;
        ps_error error;
        assert_int_equal(parse(EVERY_KIND, size, &value, &error), PS_ERROR_FORMAT);
        assert_null(value);
    }
}

static void assert_gives(const char *text, const char *expected)
{
    json_object *value;
    ps_error error;
    const ps_status status = parse(text, strlen(text), &value, &error);
    assert_string_equal(status == PS_OK ? ps_json_text(value) : error.message, expected);
    json_object_put(value);
}

static void faults_are_named_with_their_line(void **state)
{
    (void)state;
    assert_gives("[1,\n2,\n]", "invalid JSON at line 3, column 1: unexpected character");
    assert_gives("{\"a\": 1,}",
                 "invalid JSON at line 1, column 9: expected a key in double quotes");
    assert_gives("{'a': 1}", "invalid JSON at line 1, column 2: expected a key in double quotes");
    assert_gives("{\"a\" 1}", "invalid JSON at line 1, column 6: expected ':'");
    assert_gives("[1 2]", "invalid JSON at line 1, column 4: expected ',' or ']'");
    assert_gives("{} x", "invalid JSON at line 1, column 4: unexpected character");
    assert_gives("[\"é語\" 2]", "invalid JSON at line 1, column 7: expected ',' or ']'");
    assert_gives("True", "invalid JSON at line 1, column 1: unexpected character");
    assert_gives("\"\\u12g4\"", "invalid JSON at line 1, column 3: a string has an invalid escape");
    assert_gives("[\n", "invalid JSON at line 2, column 1: unexpected end of data");
    static const char *const numbers[] = {"01", "-", "-.5", "1e", "1.2.3", "1-2"};
    for (size_t i = 0; i < PS_COUNT(numbers); i++)
        assert_gives(numbers[i], "invalid JSON at line 1, column 1: invalid number");
}

static void what_is_nearly_json_is_mended(void **state)
{
    (void)state;
    assert_gives("\xEF\xBB\xBF 7 ", "7");
    assert_gives("\"a\nb\"", "\"a\\nb\"");
    assert_gives("\"\\ud83d\\u0041\\ude00\"", "\"\uFFFDA\uFFFD\"");
    assert_gives("\"\\ud836\\udc00\"", "\"\U0001D800\""); /* json-c misreads this pair */
    assert_gives("-99999999999999999999", "-9223372036854775808");
}

static void nesting_has_a_limit(void **state)
{
    (void)state;
    char text[2 * PS_JSON_MAX_DEPTH + 3] = "";
    memset(text, '[', PS_JSON_MAX_DEPTH + 1);
    memset(text + PS_JSON_MAX_DEPTH + 1, ']', PS_JSON_MAX_DEPTH + 1);
    assert_gives(text, "invalid JSON at line 1, column 129: nesting too deep");
    text[2 * PS_JSON_MAX_DEPTH + 1] = '\0';
    assert_gives(text + 1, text + 1);
}

static void a_value_may_be_read_from_within_a_text(void **state)
{
    (void)state;
    static const char text[] = "x: [1] , 2";
    json_object *value;
    ps_error error;
    size_t at = 2;
    assert_int_equal(ps_json_read_value(text, strlen(text), &at, &value, &error), PS_OK);
    assert_string_equal(ps_json_text(value), "[1]");
    assert_string_equal(text + at, ", 2");
    json_object_put(value);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_and_their_copies_are_json_cs),
        cmocka_unit_test(a_text_that_is_cut_short_is_refused),
        cmocka_unit_test(faults_are_named_with_their_line),
        cmocka_unit_test(what_is_nearly_json_is_mended),
        cmocka_unit_test(nesting_has_a_limit),
        cmocka_unit_test(a_value_may_be_read_from_within_a_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
