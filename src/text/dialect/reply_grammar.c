/* The grammar of a whole reply: reasoning, then an answer or calls. */
#include "text/dialect/gbnf.h"

#define NEWLINES " \"\\n\"{0,2}"

/* ---- Text ---- */

/* Any character, in a form that both a string and a class take. */
static void write_character(ps_buffer *out, ps_slice text, size_t *at)
{
    const size_t start = (*at)++;
    const unsigned char byte = text.data[start];
    while (*at < text.size && ps_utf8_is_continuation(text.data[*at]))
        ++*at;
    if (byte < ' ' || strchr("\"\\[]^-", byte))
        ps_buffer_printf(out, "\\x%02X", byte);
    else
        ps_slice_append(out, ps_slice_cut(text, start, *at));
}

void ps_gbnf_text(ps_buffer *out, ps_slice text)
{
    ps_buffer_append_text(out, " \"");
    for (size_t at = 0; at < text.size;)
        write_character(out, text, &at);
    ps_buffer_append_text(out, "\"");
}

/* The token that `text` starts with if it has the look of a marker, or -1. */
static int32_t marker_token(const ps_tokenizer *tokenizer, const char *text, size_t *size)
{
    static const char *const brackets[][2] = {{"<", ">"}, {"[", "]"}, {"｜", "｜"}};
    for (size_t i = 0; i < PS_COUNT(brackets); i++) {
        const size_t bracket_size = strlen(brackets[i][0]);
        if (strncmp(text, brackets[i][0], bracket_size) != 0)
            continue;
        const char *close = strstr(text + bracket_size, brackets[i][1]);
        if (!close)
            return -1;
        char spelling[PS_MARKER_MAX_BYTES + 1] = {0};
        *size = (size_t)(close - text) + bracket_size;
        memcpy(spelling, text, PS_MIN(*size, PS_MARKER_MAX_BYTES));
        return ps_tokenizer_find(tokenizer, spelling);
    }
    return -1;
}

void ps_gbnf_markers(const ps_gbnf_writer *writer, const char *markers)
{
    const char *start = ps_or_empty(markers), *at = start;
    while (*at) {
        size_t size = 0;
        const int32_t token = marker_token(writer->dialect->tokenizer, at, &size);
        if (token < 0) {
            at++;
            continue;
        }
        if (at > start)
            ps_gbnf_text(writer->out, (ps_slice){start, (size_t)(at - start)});
        ps_buffer_printf(writer->out, " <[%d]>", token);
        start = at += size;
    }
    if (at > start)
        ps_gbnf_text(writer->out, ps_slice_of(start));
}

/* A start of `stop` that isn't all of it. With `is_broken`, it ends in a character that neither
 * continues it nor starts it anew. */
static void write_false_start(ps_buffer *out, ps_slice stop, bool is_broken)
{
    const size_t end = is_broken ? stop.size : ps_utf8_previous(stop, stop.size);
    size_t depth = 0;
    for (size_t at = 0; at < end; depth++) {
        ps_buffer_append_text(out, " (");
        if (is_broken && at) {
            ps_buffer_append_text(out, "[^");
            write_character(out, stop, &(size_t){0});
            write_character(out, stop, &(size_t){at});
            ps_buffer_append_text(out, "]");
            if (at == ps_utf8_previous(stop, end)) {
                depth++;
                break;
            }
            ps_buffer_append_text(out, " | ");
        }
        ps_buffer_append_text(out, "\"");
        write_character(out, stop, &at);
        ps_buffer_append_text(out, "\"");
    }
    while (depth-- > 0)
        ps_buffer_append_text(out, depth && !is_broken ? ")?" : ")");
}

void ps_gbnf_text_without(ps_buffer *out, const char *stop)
{
    const ps_slice text = ps_slice_of(stop);
    ps_buffer_append_text(out, " ([^");
    write_character(out, text, &(size_t){0});
    ps_buffer_append_text(out, "] |");
    write_false_start(out, text, false);
    ps_buffer_append_text(out, "*");
    write_false_start(out, text, true);
    ps_buffer_append_text(out, ")*");
    write_false_start(out, text, false);
    ps_buffer_append_text(out, "*");
}

/* ---- The reply ---- */

static void write_rest_of_reasoning(const ps_gbnf_writer *writer)
{
    const ps_reasoning_form *form = writer->dialect->reasoning;
    const int32_t token = ps_tokenizer_find(writer->dialect->tokenizer, form->close);
    if (token >= 0)
        ps_buffer_printf(writer->out, " !<[%d]>*", token);
    else
        ps_gbnf_text_without(writer->out, form->close);
    ps_gbnf_markers(writer, form->close);
    ps_gbnf_markers(writer, form->next);
    ps_buffer_append_text(writer->out, form->has_headers ? "" : NEWLINES);
}

static void write_reasoning(const ps_gbnf_writer *writer, ps_reply_start start)
{
    const ps_reasoning_form *form = writer->dialect->reasoning;
    if (start == PS_START_NEW_REASONING || start == PS_START_IN_REASONING) {
        write_rest_of_reasoning(writer);
    } else if (start == PS_START_AFTER_REASONING) {
        ps_buffer_append_text(writer->out, NEWLINES);
    } else if (start == PS_START_OPEN && ps_thinking_of(writer->conversation) != PS_SWITCH_OFF) {
        ps_buffer_append_text(writer->out, form->has_headers ? " (" : " (" NEWLINES);
        ps_gbnf_markers(writer, form->open);
        write_rest_of_reasoning(writer);
        ps_buffer_append_text(writer->out, ")?");
    }
}

static void write_answer(const ps_gbnf_writer *writer, ps_reply_start start, const char *answer)
{
    const ps_reasoning_form *form = writer->dialect->reasoning;
    if (!form || !form->answer_open || start == PS_START_IN_TEXT) {
        ps_buffer_printf(writer->out, " %s", answer);
        return;
    }
    if (!form->has_headers)
        ps_buffer_printf(writer->out, " %s |", answer);
    ps_gbnf_markers(writer, form->answer_open);
    ps_buffer_printf(writer->out, " %s", answer);
    ps_gbnf_markers(writer, form->answer_close);
}

static void write_way_to_calls(const ps_gbnf_writer *writer, ps_reply_start start)
{
    const ps_reasoning_form *form = writer->dialect->reasoning;
    if (!ps_has_headers(writer->dialect)) {
        ps_buffer_append_text(writer->out, NEWLINES);
        return;
    }
    /* A prefill or a spent thinking budget has opened the answer, which must be closed first. */
    const bool is_open = start == PS_START_IN_TEXT;
    ps_buffer_append_text(writer->out, " (");
    ps_gbnf_markers(writer, is_open ? NULL : form->answer_open);
    ps_gbnf_markers(writer, form->close);
    ps_gbnf_markers(writer, form->next);
    ps_buffer_append_text(writer->out, is_open ? ")" : ")?");
}

/* With headers, no token of its own starts a call, so none can be banned. */
bool ps_conversation_needs_grammar(const ps_dialect *dialect, const ps_conversation *conversation)
{
    return ps_calls_are_forced(conversation) ||
           (ps_has_headers(dialect) && conversation->tool_choice == PS_TOOLS_NONE &&
            ps_json_length(conversation->tools));
}

ps_status ps_conversation_grammar(const ps_dialect *dialect, const ps_conversation *conversation,
                                  const ps_buffer *prompt, const char *answer, ps_buffer *gbnf,
                                  ps_error *error)
{
    const ps_gbnf_writer writer = {dialect, conversation, gbnf, &(size_t){0}};
    ps_reply_start start;
    if (!ps_reply_find_start(dialect, conversation, prompt, &start))
        return PS_FAIL_MEMORY(error);
    const bool may_answer = !ps_calls_are_forced(conversation);
    const bool may_call = ps_calls_are_allowed(conversation) &&
                          !(dialect->calls->is_unmarked && start == PS_START_IN_TEXT);
    PS_TRY(ps_tools_check(conversation, error));
    if (!may_answer && !may_call)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "tool_choice: this model can't call a tool after a continued message");
    ps_buffer_append_text(gbnf, "\n");
    if (may_call)
        PS_TRY(ps_gbnf_calls(&writer, error));

    ps_buffer_append_text(gbnf, PS_REPLY_RULE " ::=");
    if (dialect->reasoning)
        write_reasoning(&writer, start);
    ps_buffer_append_text(gbnf, " (");
    if (may_answer)
        write_answer(&writer, start, answer ? answer : ".*");
    if (may_call) {
        ps_buffer_append_text(gbnf, may_answer ? " |" : "");
        write_way_to_calls(&writer, start);
        ps_buffer_append_text(gbnf, " " PS_CALLS_RULE);
    }
    ps_buffer_append_text(gbnf, ")\n");
    return gbnf->failed ? PS_FAIL_MEMORY(error) : PS_OK;
}
