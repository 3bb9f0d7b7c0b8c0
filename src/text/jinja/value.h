/* Python's values, as a template sees them. They are passed by copy and point into the arena, the
 * template or the caller's JSON. */
#ifndef PS_TEXT_JINJA_VALUE_H
#define PS_TEXT_JINJA_VALUE_H

#include "text/jinja/context.h"

/* Wide enough for every integer that json-c reads. Arithmetic past it is refused. */
typedef __int128 jinja_int;

typedef enum {
    J_MISSING, /* an argument that was left out; templates never see it */
    J_UNDEFINED,
    J_NONE,
    J_BOOL,
    J_INT,
    J_FLOAT,
    J_STRING,
    J_LIST,
    J_TUPLE,
    J_RANGE,
    J_KEYS,
    J_VALUES,
    J_ITEMS,
    J_GENERATOR,
    J_DICT,
    J_NAMESPACE,
    J_CYCLER,
    J_LOOP,
    J_MACRO,
    J_FUNCTION,
} jinja_type;

typedef struct jinja_value {
    uint8_t type;    /* a jinja_type */
    uint8_t owner;   /* undefined: the type that lacks the attribute, or J_MISSING */
    bool is_markup;  /* string: marked safe, so that it escapes what is added to it */
    bool is_group;   /* tuple: from groupby, with the attributes grouper and list */
    uint32_t size;   /* bytes of a string or of an undefined's name; items of a sequence */
    uint32_t length; /* string: its characters, or 0 when they haven't been counted */
    union {
        jinja_int integer; /* int, bool */
        double real;
        struct {
            union {
                const char *text;                /* string, undefined; not zero-terminated */
                const struct jinja_value *items; /* list, tuple, the views of a dict */
            };
            struct jinja_room *room; /* free space around the text or items, or NULL */
        };
        const struct jinja_range *range;
        struct jinja_cursor *cursor; /* generator, cycler */
        struct jinja_dict *dict;     /* dict, namespace */
        struct jinja_loop *loop;
        const struct jinja_macro *macro;
        struct jinja_function *function;
    };
} jinja_value;

typedef struct jinja_range {
    int64_t start, stop, step;
} jinja_range;

/* A generator's items are computed at once but, as in Python, can be read only once. */
typedef struct jinja_cursor {
    jinja_value items;
    size_t position;
} jinja_cursor;

/* A list being built. Starts as {0}. */
typedef struct {
    jinja_value *items;
    size_t size, capacity;
} jinja_list;

typedef struct {
    jinja_value key, value;
} jinja_entry;

/* Keeps the order of insertion. Starts as {0}. */
typedef struct jinja_dict {
    jinja_entry *entries;
    uint32_t *slots; /* [2 * capacity] entry numbers from 1, by hash; NULL in a small dict */
    size_t size, capacity;
} jinja_dict;

/* The arguments for "%.*s". */
#define J_TEXT(string) (int)PS_MIN((string).size, 1000), (string).text

static inline jinja_value j_none(void)
{
    return (jinja_value){.type = J_NONE};
}

static inline jinja_value j_bool(bool truth)
{
    return (jinja_value){.type = J_BOOL, .integer = truth};
}

static inline jinja_value j_int(jinja_int integer)
{
    return (jinja_value){.type = J_INT, .integer = integer};
}

static inline jinja_value j_float(double real)
{
    return (jinja_value){.type = J_FLOAT, .real = real};
}

static inline jinja_value j_string(const char *text, size_t size)
{
    return (jinja_value){.type = J_STRING, .size = size, .text = text};
}

static inline jinja_value j_text(const char *text)
{
    return j_string(text, strlen(text));
}

/* Bytes `start` to `end` of a string, without a copy. */
static inline jinja_value j_substring(jinja_value string, size_t start, size_t end)
{
    if (end - start != string.size)
        string.length = string.length == string.size ? end - start : 0;
    string.text += start;
    string.size = end - start;
    return string;
}

static inline jinja_value j_undefined(jinja_type owner, jinja_value name)
{
    return (jinja_value){.type = J_UNDEFINED, .owner = owner, .size = name.size, .text = name.text};
}

static inline jinja_value j_sequence(jinja_type type, jinja_list list)
{
    return (jinja_value){.type = type, .size = list.size, .items = list.items};
}

/* Item `index` of a list, a tuple, a view or a range. */
static inline jinja_value j_at(jinja_value sequence, size_t index)
{
    if (sequence.type == J_RANGE)
        return j_int(sequence.range->start + (jinja_int)index * sequence.range->step);
    return sequence.items[index];
}

static inline bool is_integer(jinja_value value)
{
    return value.type == J_BOOL || value.type == J_INT;
}

static inline bool is_number(jinja_value value)
{
    return is_integer(value) || value.type == J_FLOAT;
}

static inline bool is_list_or_tuple(jinja_value value)
{
    return value.type == J_LIST || value.type == J_TUPLE;
}

/* Whether j_at reads it. */
static inline bool has_items(jinja_value value)
{
    return value.type >= J_LIST && value.type <= J_ITEMS;
}

static inline bool is_iterable(jinja_value value)
{
    return value.type == J_UNDEFINED || (value.type >= J_STRING && value.type <= J_DICT);
}

static inline bool can_be_key(jinja_value value)
{
    return value.type != J_LIST && value.type != J_DICT && value.type != J_KEYS &&
           value.type != J_ITEMS;
}

/* Whether an optional argument is there and isn't None. */
static inline bool is_given(jinja_value value)
{
    return value.type != J_MISSING && value.type != J_NONE;
}

static inline bool is_text(jinja_value string, const char *text)
{
    return (!string.size || *string.text == *text) && strlen(text) == string.size &&
           !memcmp(string.text, text, string.size);
}

/* ---- value.c ---- */

const char *ps_jinja_type_name(jinja_type type);
/* Fails with "expected WHAT", or with the name of what is undefined. */
_Noreturn void ps_jinja_fail_type(jinja_context *c, jinja_value found, const char *expected);
/* These check a type. Integers are clamped to half the range of int64_t, so that sums fit. */
jinja_value ps_jinja_need_string(jinja_context *c, jinja_value value);
int64_t ps_jinja_need_int(jinja_context *c, jinja_value value);
int64_t ps_jinja_int_or(jinja_context *c, jinja_value value, int64_t if_missing);
double ps_jinja_need_float(jinja_context *c, jinja_value value);
/* Rounds towards zero. */
jinja_int ps_jinja_float_to_int(jinja_context *c, double real);

bool ps_jinja_truth(jinja_value value);
size_t ps_jinja_length(jinja_context *c, jinja_value value);
/* Moves what c->text has gained since its size was `mark` into a zero-terminated string. */
jinja_value ps_jinja_take(jinja_context *c, size_t mark);
/* Two strings, or two lists or tuples. Growing one in a loop takes linear time and memory. */
jinja_value ps_jinja_concatenate(jinja_context *c, jinja_value left, jinja_value right);

void ps_jinja_push(jinja_context *c, jinja_list *list, jinja_value item);
jinja_value ps_jinja_pair(jinja_context *c, jinja_value first, jinja_value second);
jinja_value ps_jinja_cursor(jinja_context *c, jinja_type type, jinja_list items);
/* What a loop over the value visits, as something that j_at reads. Uses up a generator. */
jinja_value ps_jinja_iterate(jinja_context *c, jinja_value value);
/* The same in a new list. */
jinja_list ps_jinja_collect(jinja_context *c, jinja_value value);
jinja_value ps_jinja_from_json(jinja_context *c, json_object *json);

/* ---- dict.c ---- */

/* An empty dict or namespace. */
jinja_value ps_jinja_dict(jinja_context *c, jinja_type type);
/* NULL when the key is absent. */
jinja_value *ps_jinja_find(jinja_context *c, const jinja_dict *dict, jinja_value key);
void ps_jinja_set(jinja_context *c, jinja_dict *dict, jinja_value key, jinja_value value);
/* `type` is J_KEYS, J_VALUES or J_ITEMS. */
jinja_value ps_jinja_view(jinja_context *c, const jinja_dict *dict, jinja_type type);

/* ---- operators.c ---- */

typedef enum {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_CONCATENATE,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
} jinja_operator;

const char *ps_jinja_operator_text(jinja_operator op);
/* OP_ADD to OP_CONCATENATE. */
jinja_value ps_jinja_operate(jinja_context *c, jinja_operator op, jinja_value a, jinja_value b);
jinja_value ps_jinja_negate(jinja_context *c, jinja_value number);
/* OP_EQUAL to OP_NOT_IN. */
bool ps_jinja_compare(jinja_context *c, jinja_operator op, jinja_value a, jinja_value b);
bool ps_jinja_equal(jinja_context *c, jinja_value a, jinja_value b);
/* A stable sort by key. */
void ps_jinja_sort(jinja_context *c, jinja_entry *entries, size_t count, bool descending);

/* ---- access.c ---- */

/* Python's own attributes, or J_MISSING. */
jinja_value ps_jinja_own_attribute(jinja_context *c, jinja_value object, jinja_value name);
/* object.name: an attribute, else an item. */
jinja_value ps_jinja_attribute(jinja_context *c, jinja_value object, jinja_value name);
/* object[key]: an item, else an attribute. */
jinja_value ps_jinja_item(jinja_context *c, jinja_value object, jinja_value key);
jinja_value ps_jinja_slice(jinja_context *c, jinja_value object, jinja_value start,
                           jinja_value stop, jinja_value step);

/* ---- print.c, format.c, tojson.c ---- */

/* These append to c->text: Python's str(), its repr(), and a string `count` times. */
void ps_jinja_print(jinja_context *c, jinja_value value);
void ps_jinja_print_repr(jinja_context *c, jinja_value value);
void ps_jinja_print_repeated(jinja_context *c, jinja_value string, int64_t count);
/* Appends \xNN, \uNNNN or \UNNNNNNNN. */
void ps_jinja_print_code(jinja_context *c, int32_t code);
/* Appends the digits of the absolute value. */
void ps_jinja_print_digits(jinja_context *c, jinja_int integer, int base);
jinja_value ps_jinja_to_string(jinja_context *c, jinja_value value);
/* Escapes for HTML, unless the value is markup already. */
jinja_value ps_jinja_escape(jinja_context *c, jinja_value value);

/* format % values */
jinja_value ps_jinja_format_percent(jinja_context *c, jinja_value format, jinja_value values);

#endif
