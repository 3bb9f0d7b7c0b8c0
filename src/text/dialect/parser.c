/* Reads a reply a byte at a time, so that it doesn't matter how the text is cut. Markers move it
 * from place to place by the tables of forms.c, and the place says what any other byte means. */
#include <stdlib.h>

#include "text/dialect/internal.h"
#include "text/dialect/values.h"

enum { REASONING_EDGES, CALL_EDGES, ENVELOPE_EDGES, N_TABLES };
enum { MAX_HEADER_BYTES = PS_NAME_MAX_BYTES + 128 };

struct ps_reply_parser {
    const ps_call_form *form;
    const ps_conversation *conversation;
    const ps_edge *tables[N_TABLES]; /* NULL where one doesn't apply */
    ps_piece_fn *emit;
    void *user;

    ps_place place;
    bool skips_newlines;
    char held[PS_MARKER_MAX_BYTES + 1]; /* may be the start of a marker */
    size_t n_held;
    ps_buffer pending; /* white space and the start of a call: text, unless a marker claims it */
    ps_buffer piece;   /* not given out yet */
    ps_piece_kind piece_kind;

    /* For a reply in several messages */
    bool has_headers;
    ps_buffer header;    /* so far, with its markers */
    unsigned given;      /* the kinds of pieces, as bits */
    bool starts_message; /* nothing of it has been given out */

    /* The call being read */
    size_t n_calls;
    bool is_announced;
    enum { NO_ARGUMENTS, JSON_ARGUMENTS, PAIR_ARGUMENTS } syntax;
    size_t n_pairs;
    json_object *schema;
    ps_buffer name, key, arguments;
    ps_buffer stray; /* what follows a whole value: text, but not in the middle of the call */
    ps_mender json;
    ps_value_reader value;
};

/* ---- Pieces ---- */

static bool has_failed(const ps_reply_parser *parser)
{
    return parser->pending.failed || parser->piece.failed || parser->name.failed ||
           parser->key.failed || parser->arguments.failed || parser->header.failed ||
           parser->stray.failed;
}

static void flush_piece(ps_reply_parser *parser)
{
    if (parser->piece.size && !has_failed(parser))
        parser->emit(parser->user, parser->piece_kind, parser->piece.data, parser->piece.size);
    ps_buffer_truncate(&parser->piece, 0);
}

static void give(ps_reply_parser *parser, ps_piece_kind kind, ps_slice text)
{
    const bool is_surplus = parser->conversation->one_call_at_most && parser->n_calls > 1 &&
                            (kind == PS_PIECE_CALL || kind == PS_PIECE_ARGUMENTS);
    if (!text.size || is_surplus)
        return;
    if (kind != parser->piece_kind)
        flush_piece(parser);
    parser->piece_kind = kind;
    if (parser->starts_message && parser->given & 1u << kind)
        ps_buffer_append_text(&parser->piece, "\n\n");
    parser->starts_message = false;
    parser->given |= 1u << kind;
    ps_slice_append(&parser->piece, text);
}

static void give_buffer(ps_reply_parser *parser, ps_piece_kind kind, ps_buffer *text)
{
    give(parser, kind, ps_slice_of_buffer(text));
    ps_buffer_truncate(text, 0);
}

static ps_piece_kind prose_kind(const ps_reply_parser *parser)
{
    return parser->place == PS_IN_REASONING && !parser->conversation->reasoning_stays_in_text
               ? PS_PIECE_REASONING
               : PS_PIECE_TEXT;
}

/* ---- Calls ---- */

static void give_arguments(ps_reply_parser *parser)
{
    if (parser->is_announced)
        give_buffer(parser, PS_PIECE_ARGUMENTS, &parser->arguments);
}

/* From here on the text is a call. False if it has no name that will do. */
static bool announce(ps_reply_parser *parser)
{
    if (parser->is_announced)
        return true;
    json_object *tool = ps_tool_find(parser->conversation, ps_or_empty(parser->name.data));
    if (!parser->name.size || (!tool && parser->form->is_unmarked))
        return false;
    parser->schema = ps_json_get(tool, "parameters");
    parser->is_announced = true;
    parser->n_calls++;
    ps_buffer_truncate(&parser->pending, 0);
    give_buffer(parser, PS_PIECE_CALL, &parser->name);
    return true;
}

static void start_pairs(ps_reply_parser *parser)
{
    if (parser->syntax == NO_ARGUMENTS) {
        parser->syntax = PAIR_ARGUMENTS;
        ps_buffer_append_text(&parser->arguments, "{");
    }
}

static unsigned types_of_key(const ps_reply_parser *parser)
{
    json_object *schema = ps_schema_of_argument(parser->schema, ps_or_empty(parser->key.data));
    const ps_value_rule rule = ps_value_rule_of(schema, parser->schema);
    const bool is_json = ps_calls_are_forced(parser->conversation) && !ps_value_may_be_raw(&rule);
    return is_json ? rule.types & ~PS_JSON_STRING : rule.types;
}

static void start_value(ps_reply_parser *parser, ps_place place)
{
    ps_buffer_append_text(&parser->arguments, parser->n_pairs++ ? ", \"" : "\"");
    ps_json_escape(&parser->arguments, ps_slice_of_buffer(&parser->key));
    ps_buffer_append_text(&parser->arguments, "\": ");
    parser->value = (ps_value_reader){.out = &parser->arguments, .types = PS_JSON_STRING};
    if (place != PS_IN_STRING_VALUE)
        parser->value.types =
            place == PS_IN_VALUE ? types_of_key(parser) : PS_JSON_ANY & ~PS_JSON_STRING;
    parser->skips_newlines = parser->form->pairs && parser->form->pairs->has_newlines;
    ps_buffer_truncate(&parser->pending, 0);
}

/* Makes the arguments whole, or forgets them if the call was never announced. */
static void end_call(ps_reply_parser *parser)
{
    start_pairs(parser);
    if (parser->syntax == JSON_ARGUMENTS)
        ps_mender_close(&parser->json);
    else
        ps_buffer_append_text(&parser->arguments, "}");
    give_arguments(parser);
    give_buffer(parser, PS_PIECE_TEXT, &parser->stray);
    ps_buffer_truncate(&parser->arguments, 0);
    ps_buffer_truncate(&parser->name, 0);
    parser->is_announced = false;
    parser->syntax = NO_ARGUMENTS;
    parser->n_pairs = 0;
}

/* What was read since the last sure part of a call is text after all. */
static void fall_back_to_text(ps_reply_parser *parser)
{
    end_call(parser);
    ps_buffer_truncate(&parser->header, 0);
    give_buffer(parser, PS_PIECE_TEXT, &parser->pending);
    parser->place = PS_IN_TEXT;
    parser->skips_newlines = false;
}

/* ---- Moving from place to place ---- */

/* False when the call can't go on so. */
static bool enter_call_place(ps_reply_parser *parser, ps_place to)
{
    if (to & PS_VALUES) {
        start_value(parser, to);
    } else if (to & (PS_GAP_PAIRS | PS_IN_KEY)) {
        if (parser->syntax == JSON_ARGUMENTS || !announce(parser))
            return false;
        start_pairs(parser);
        ps_buffer_truncate(&parser->key, 0);
    } else if (to == PS_IN_NAME) {
        return !parser->is_announced && !parser->name.size;
    } else if (to == PS_IN_QUOTES) {
        return ps_mender_open_string(&parser->json);
    } else if (to == PS_IN_JSON && parser->place == PS_IN_QUOTES) {
        ps_mender_close_string(&parser->json);
    } else if (to == PS_IN_JSON) {
        const bool awaits_name = !parser->name.size && parser->form->after_json == PS_GAP_ENVELOPE;
        if (parser->syntax != NO_ARGUMENTS || (!awaits_name && !announce(parser)))
            return false;
        parser->syntax = JSON_ARGUMENTS;
        parser->json = (ps_mender){.out = &parser->arguments};
        ps_mender_push(&parser->json, '{');
    }
    return true;
}

/* The marker that leads there is pending already. */
static void move_in_call(ps_reply_parser *parser, ps_place to)
{
    const bool ends_call = to & (PS_AT_ANSWER | PS_GAP_AFTER_CALL | PS_GAP_HEADER);
    if (parser->place & PS_VALUES)
        ps_value_close(&parser->value);
    if (ends_call ? parser->place != PS_GAP_AFTER_CALL && !announce(parser)
                  : !enter_call_place(parser, to)) {
        fall_back_to_text(parser);
        return;
    }
    if (ends_call) {
        end_call(parser);
        parser->skips_newlines = true;
    }
    if (ends_call || (parser->is_announced && to & (PS_IN_JSON | PS_IN_QUOTES | PS_GAP_PAIRS)))
        ps_buffer_truncate(&parser->pending, 0);
    give_arguments(parser);
    parser->place = to;
}

static void move_in_prose(ps_reply_parser *parser, ps_place to)
{
    const bool stays_in_text = parser->conversation->reasoning_stays_in_text;
    if (stays_in_text)
        give_buffer(parser, PS_PIECE_TEXT, &parser->pending);
    ps_buffer_truncate(&parser->pending, 0);
    parser->skips_newlines = !stays_in_text && !(parser->place & PS_HEADERS);
    parser->place = to;
}

/* ---- Headers ---- */

/* The tool that a header addresses, as in "to=functions.NAME", or nothing. */
static ps_slice recipient_of(const char *header)
{
    static const char address[] = "to=", namespace[] = "functions.", self[] = "assistant";
    const char *name = strstr(header, address);
    name = name ? name + strlen(address) : "";
    if (!strncmp(name, namespace, strlen(namespace)))
        name += strlen(namespace);
    else if (!strncmp(name, self, strlen(self)) && !ps_is_name_byte(name[strlen(self)]))
        name = "";
    size_t size = 0;
    while (size < PS_NAME_MAX_BYTES && ps_is_name_byte(name[size]))
        size++;
    return (ps_slice){name, ps_utf8_valid_size((ps_slice){name, size})};
}

/* Without tools, a message to one is no answer either, and counts as reasoning. */
static void end_header(ps_reply_parser *parser)
{
    const char *header = ps_or_empty(parser->header.data);
    const ps_slice recipient = recipient_of(header);
    if (recipient.size && parser->tables[CALL_EDGES]) {
        ps_slice_append(&parser->name, recipient);
        ps_buffer_truncate(&parser->pending, 0);
        parser->place = PS_GAP_BEFORE_JSON;
    } else {
        move_in_prose(parser,
                      recipient.size || strstr(header, "analysis") ? PS_IN_REASONING : PS_IN_TEXT);
        parser->starts_message = !parser->conversation->reasoning_stays_in_text;
    }
    ps_buffer_truncate(&parser->header, 0);
}

/* A header stays pending, since it may still turn out to be a call's, or to be no header. */
static void follow_reasoning_edge(ps_reply_parser *parser, const ps_edge *edge)
{
    if (edge->to == PS_IN_HEADER) {
        ps_buffer_append_text(&parser->header, edge->marker);
        parser->place = PS_IN_HEADER;
    } else if (parser->place & PS_HEADERS) {
        end_header(parser);
    } else {
        move_in_prose(parser, edge->to);
    }
}

static bool read_header(ps_reply_parser *parser, char byte)
{
    if (parser->header.size > MAX_HEADER_BYTES)
        return false;
    ps_buffer_append(&parser->header, &byte, 1);
    ps_buffer_append(&parser->pending, &byte, 1);
    return true;
}

/* ---- Bytes that are no marker ---- */

static const ps_edge *find_edge(const ps_reply_parser *parser, const char *marker)
{
    for (size_t i = 0; i < N_TABLES; i++)
        for (const ps_edge *edge = parser->tables[i]; edge && edge->marker; edge++)
            if (edge->from & parser->place && (!marker || !strcmp(edge->marker, marker)))
                return edge;
    return NULL;
}

static void read_prose(ps_reply_parser *parser, char byte)
{
    if (byte == '\n' && parser->skips_newlines)
        return;
    parser->skips_newlines = false;
    ps_buffer_append(&parser->pending, &byte, 1);
    if ((parser->place & PS_FRESH ? ps_is_blank(byte) : byte == '\n') && find_edge(parser, NULL))
        return;
    if (parser->place & PS_FRESH)
        parser->place = PS_IN_TEXT;
    give_buffer(parser, prose_kind(parser), &parser->pending);
}

static bool read_json(ps_reply_parser *parser, char byte)
{
    if (!ps_mender_push(&parser->json, byte))
        return false;
    if (!parser->is_announced)
        ps_buffer_append(&parser->pending, &byte, 1);
    give_arguments(parser);
    if (parser->json.state == PS_MENDER_DONE)
        move_in_call(parser, parser->form->after_json);
    return true;
}

static void read_value(ps_reply_parser *parser, char byte)
{
    const bool is_skipped = byte == '\n' && parser->skips_newlines;
    parser->skips_newlines = false;
    if (is_skipped)
        return;
    const bool is_taken = ps_value_push(&parser->value, byte);
    give_arguments(parser);
    if (!is_taken)
        ps_buffer_append(&parser->stray, &byte, 1);
}

static bool read_word(ps_reply_parser *parser, char byte)
{
    ps_buffer *word = parser->place == PS_IN_KEY ? &parser->key : &parser->name;
    const bool fits =
        parser->place == PS_IN_KEY ? (unsigned char)byte >= ' ' : ps_is_name_byte(byte);
    if (!fits || (parser->place != PS_IN_IGNORED && word->size == PS_NAME_MAX_BYTES))
        return false;
    if (parser->place != PS_IN_IGNORED)
        ps_buffer_append(word, &byte, 1);
    ps_buffer_append(&parser->pending, &byte, 1);
    return true;
}

/* False when the place has changed instead, and the byte is still to be read. */
static bool read_byte(ps_reply_parser *parser, char byte)
{
    const ps_edge *other = NULL;
    bool is_read = true;
    if (parser->place & (PS_PROSE | PS_IN_REASONING))
        read_prose(parser, byte);
    else if (parser->place & PS_VALUES)
        read_value(parser, byte);
    else if (parser->place & (PS_IN_JSON | PS_IN_QUOTES))
        is_read = read_json(parser, byte);
    else if (parser->place & (PS_IN_NAME | PS_IN_IGNORED | PS_IN_KEY))
        is_read = read_word(parser, byte);
    else if (parser->place == PS_IN_HEADER)
        is_read = read_header(parser, byte);
    else if ((is_read = ps_is_blank(byte)))
        ps_buffer_append(&parser->pending, &byte, 1);
    else
        other = find_edge(parser, "");
    if (other)
        move_in_call(parser, other->to);
    else if (!is_read)
        fall_back_to_text(parser);
    return is_read;
}

/* ---- Markers ---- */

static bool is_in_json_string(const ps_reply_parser *parser)
{
    return (parser->place == PS_IN_JSON && parser->json.state == PS_MENDER_IN_STRING) ||
           (parser->place & PS_VALUES && parser->value.mender.state == PS_MENDER_IN_STRING);
}

/* Follows a marker that the held bytes start with, and returns its size. Without one, sets
 * `may_grow` if more bytes could make one. */
static size_t follow_marker(ps_reply_parser *parser, bool *may_grow)
{
    for (size_t i = 0; i < N_TABLES; i++)
        for (const ps_edge *edge = parser->tables[i]; edge && edge->marker; edge++) {
            if (!(edge->from & parser->place) || edge->marker[0] != parser->held[0])
                continue;
            const size_t size = strlen(edge->marker);
            if (!size || memcmp(edge->marker, parser->held, PS_MIN(size, parser->n_held)) != 0)
                continue;
            if (size > parser->n_held) {
                *may_grow = true;
                continue;
            }
            ps_buffer_append(&parser->pending, edge->marker, size);
            if (i == REASONING_EDGES)
                follow_reasoning_edge(parser, edge);
            else
                move_in_call(parser, edge->to);
            return size;
        }
    return 0;
}

static void read_held(ps_reply_parser *parser, bool is_last)
{
    while (parser->n_held) {
        bool may_grow = false;
        size_t n_read = is_in_json_string(parser) ? 0 : follow_marker(parser, &may_grow);
        if (!n_read && may_grow && !is_last)
            return;
        if (!n_read)
            n_read = read_byte(parser, parser->held[0]);
        parser->n_held -= n_read;
        memmove(parser->held, parser->held + n_read, parser->n_held);
    }
}

static bool is_part_of_marker(const ps_reply_parser *parser, const char *text, size_t size)
{
    for (size_t i = 0; i < N_TABLES; i++)
        for (const ps_edge *edge = parser->tables[i]; edge && edge->marker; edge++)
            for (size_t at = 0; at + size <= strlen(edge->marker); at++)
                if (!memcmp(edge->marker + at, text, size))
                    return true;
    return false;
}

/* ---- The interface ---- */

ps_reply_parser *ps_reply_parser_create(const ps_dialect *dialect,
                                        const ps_conversation *conversation,
                                        const ps_buffer *prompt, ps_piece_fn *emit, void *user)
{
    static const ps_place places[] = {
        [PS_START_OPEN] = PS_AT_OPENING,           [PS_START_NEW_REASONING] = PS_IN_REASONING,
        [PS_START_IN_REASONING] = PS_IN_REASONING, [PS_START_AFTER_REASONING] = PS_AT_ANSWER,
        [PS_START_IN_TEXT] = PS_IN_TEXT,
    };
    ps_reply_start start;
    if (!ps_reply_find_start(dialect, conversation, prompt, &start))
        return NULL;
    ps_reply_parser *parser = malloc(sizeof *parser);
    if (!parser)
        return NULL;
    *parser = (ps_reply_parser){
        .form = dialect->calls,
        .conversation = conversation,
        .emit = emit,
        .user = user,
        .place = places[start],
        .has_headers = ps_has_headers(dialect),
        .skips_newlines = !conversation->reasoning_stays_in_text &&
                          (start == PS_START_NEW_REASONING || start == PS_START_AFTER_REASONING),
    };
    if (dialect->reasoning)
        parser->tables[REASONING_EDGES] = dialect->reasoning->edges;
    if (parser->has_headers && start == PS_START_OPEN)
        parser->place = PS_GAP_HEADER;
    if (ps_calls_are_allowed(conversation)) {
        parser->tables[CALL_EDGES] = dialect->calls->edges;
        if (dialect->calls->after_json == PS_GAP_ENVELOPE)
            parser->tables[ENVELOPE_EDGES] = ps_envelope_edges;
    }
    return parser;
}

void ps_reply_parser_destroy(ps_reply_parser *parser)
{
    if (!parser)
        return;
    ps_buffer *buffers[] = {
        &parser->pending,   &parser->piece,     &parser->name,       &parser->key,
        &parser->arguments, &parser->json.word, &parser->value.held, &parser->value.mender.word,
        &parser->header,    &parser->stray};
    for (size_t i = 0; i < PS_COUNT(buffers); i++)
        ps_buffer_free(buffers[i]);
    free(parser);
}

bool ps_reply_parser_push(ps_reply_parser *parser, const char *text, size_t size, bool is_special)
{
    if (is_special && size && !is_part_of_marker(parser, text, size))
        size = 0;
    for (size_t i = 0; i < size; i++) {
        parser->held[parser->n_held++] = text[i];
        read_held(parser, false);
    }
    flush_piece(parser);
    return !has_failed(parser);
}

bool ps_reply_parser_finish(ps_reply_parser *parser)
{
    read_held(parser, true);
    if (parser->place & PS_VALUES)
        ps_value_close(&parser->value);
    /* A call without arguments, whose <|call|> has ended the reply. */
    if (parser->place == PS_GAP_BEFORE_JSON && parser->has_headers)
        announce(parser);
    const bool is_after_marker =
        parser->is_announced || parser->place & (PS_AT_ANSWER | PS_GAP_AFTER_CALL);
    const ps_slice pending = ps_slice_of_buffer(&parser->pending);
    if ((is_after_marker && strspn(pending.data, " \t\r\n") == pending.size) ||
        (parser->place & PS_HEADERS && !parser->conversation->reasoning_stays_in_text))
        ps_buffer_truncate(&parser->pending, 0);
    if (parser->place == PS_IN_REASONING)
        give_buffer(parser, prose_kind(parser), &parser->pending);
    fall_back_to_text(parser);
    flush_piece(parser);
    return !has_failed(parser);
}

bool ps_reply_parser_is_reasoning(const ps_reply_parser *parser)
{
    return parser->place == PS_IN_REASONING;
}
