/* Tokens and the syntax tree. */
#ifndef PS_TEXT_JINJA_SYNTAX_H
#define PS_TEXT_JINJA_SYNTAX_H

#include "text/jinja/builtins.h"

typedef enum {
    TOKEN_END_OF_FILE,
    TOKEN_TEXT,
    TOKEN_PRINT,     /* {{ */
    TOKEN_STATEMENT, /* {% */
    TOKEN_CLOSE,     /* }} or %} */
    TOKEN_NAME,
    TOKEN_SYMBOL,
    TOKEN_LITERAL,
} jinja_token_kind;

typedef struct jinja_token {
    jinja_token_kind kind;
    int line;
    struct jinja_token *next; /* the end of the file leads to itself */
    jinja_value value;        /* the text, or a literal's value; equal names share one pointer */
} jinja_token;

/* What each kind of node keeps where. Lists are linked through `next`. */
typedef enum {
    NODE_LITERAL,   /* value */
    NODE_NAME,      /* value */
    NODE_LIST,      /* list */
    NODE_TUPLE,     /* list */
    NODE_DICT,      /* list: key, value, key, value */
    NODE_ATTRIBUTE, /* left.value */
    NODE_ITEM,      /* left[right] */
    NODE_SLICE,     /* left[list: start, stop, step] */
    NODE_CALL,      /* left(list) */
    NODE_FILTER,    /* left|value(list); `left` is NULL where a block's text comes in */
    NODE_TEST,      /* left is value(list) */
    NODE_KEYWORD,   /* value=left, an argument; or a parameter, with `left` as its default */
    NODE_SPREAD,    /* *left, or **left when op is OP_POWER */
    NODE_NOT,       /* not left */
    NODE_SIGN,      /* op left */
    NODE_BINARY,    /* left op right */
    NODE_COMPARE,   /* left, then a list of NODE_BINARY with op and right */
    NODE_AND,       /* left and right */
    NODE_OR,        /* left or right */
    NODE_CHOICE,    /* left if condition else right */

    NODE_PRINT,      /* left */
    NODE_IF,         /* condition, body, otherwise */
    NODE_FOR,        /* for left in right if condition: body, otherwise */
    NODE_SET,        /* left = right */
    NODE_CAPTURE,    /* body through the filters in right, assigned to left or else printed */
    NODE_WITH,       /* list of NODE_SET, body */
    NODE_MACRO,      /* value(list): body */
    NODE_CALL_BLOCK, /* the call in left, given the NODE_MACRO in right as its caller */
    NODE_BREAK,
    NODE_CONTINUE,
} jinja_node_kind;

/* Names with a meaning of their own in a loop or a macro. */
typedef enum { NAME_LOOP, NAME_CALLER, NAME_VARARGS, NAME_KWARGS, N_SPECIAL_NAMES } jinja_special;

typedef struct jinja_node {
    jinja_node_kind kind;
    jinja_operator op;
    int line;
    bool is_recursive; /* for */
    /* for, macro: the special names that the body mentions, as the lexer gave them, or NULL */
    const char *specials[N_SPECIAL_NAMES];
    const jinja_builtin *builtin; /* filter, test: NULL when unknown */
    struct jinja_node *left, *right, *condition, *list, *body, *otherwise, *next;
    jinja_value value;
} jinja_node;

typedef struct {
    jinja_context *c;
    const jinja_token *token; /* the next one */
    bool in_loop;
    const char *specials[N_SPECIAL_NAMES]; /* mentioned since the enclosing body began */
} jinja_parser;

const jinja_token *ps_jinja_tokenize(jinja_context *c, const char *source, size_t size);
const jinja_node *ps_jinja_parse(jinja_context *c, const jinja_token *tokens);

/* ---- Expressions, and the pieces that statements share with them ---- */

jinja_node *ps_jinja_node(jinja_parser *p, jinja_node_kind kind, jinja_node *left);
/* Whether the next token is this name or symbol. */
bool ps_jinja_peek(const jinja_parser *p, const char *word);
bool ps_jinja_accept(jinja_parser *p, const char *word);
void ps_jinja_expect(jinja_parser *p, const char *word);
jinja_value ps_jinja_expect_token(jinja_parser *p, jinja_token_kind kind, const char *description);

typedef jinja_node *jinja_parse_fn(jinja_parser *p);

jinja_node *ps_jinja_parse_expression(jinja_parser *p);
/* An expression that leaves a following `if` alone. */
jinja_node *ps_jinja_parse_condition(jinja_parser *p);
/* One item, or a tuple without parentheses. */
jinja_node *ps_jinja_parse_tuple(jinja_parser *p, jinja_parse_fn *parse_item);
/* A filter's name and arguments, after the bar. */
jinja_node *ps_jinja_parse_filter(jinja_parser *p, jinja_node *input);

#endif
