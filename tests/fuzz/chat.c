/* The target that splits a model's reply into text, reasoning and tool calls. */
#include "fuzz.h"

static const char MESSAGES[] = "[{\"role\": \"user\", \"content\": \"Hi\"}]";
static const char TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"n\": {\"type\": [\"integer\", \"string\", \"null\"]},"
    "\"o\": {\"type\": \"object\"}}}}}]";

typedef struct {
    ps_buffer all;       /* the pieces, with a mark wherever a block starts */
    ps_buffer arguments; /* of the latest call */
    int last_kind;
    bool has_call;
} pieces;

static void end_call(pieces *found)
{
    if (found->arguments.size)
        fuzz_require_json(ps_slice_of_buffer(&found->arguments));
    ps_buffer_truncate(&found->arguments, 0);
}

static void take_piece(void *user, ps_piece_kind kind, const char *text, size_t size)
{
    pieces *found = user;
    REQUIRE(size > 0 && fuzz_is_utf8((ps_slice){text, size}));
    if (kind == PS_PIECE_ARGUMENTS) {
        REQUIRE(found->last_kind == PS_PIECE_CALL || found->last_kind == PS_PIECE_ARGUMENTS);
        ps_buffer_append(&found->arguments, text, size);
    } else {
        end_call(found);
    }
    if ((int)kind != found->last_kind || kind == PS_PIECE_CALL)
        ps_buffer_printf(&found->all, "\n[%d]", (int)kind);
    ps_buffer_append(&found->all, text, size);
    found->last_kind = (int)kind;
    found->has_call |= kind == PS_PIECE_CALL;
}

static pieces parse(const ps_dialect *dialect, const ps_conversation *conversation,
                    const ps_buffer *prompt, ps_slice reply, bool by_character)
{
    pieces found = {.last_kind = -1};
    ps_reply_parser *parser =
        ps_reply_parser_create(dialect, conversation, prompt, take_piece, &found);
    REQUIRE(parser);
    for (size_t start = 0, end = 0; start < reply.size; start = end) {
        if (by_character)
            ps_utf8_next(reply, &end);
        else
            end = reply.size;
        REQUIRE(ps_reply_parser_push(parser, reply.data + start, end - start, false));
    }
    REQUIRE(ps_reply_parser_finish(parser));
    ps_reply_parser_destroy(parser);
    end_call(&found);
    ps_buffer_free(&found.arguments);
    return found;
}

/* The pieces don't depend on where the reply is cut. A reply counts as taken if it has a call. */
bool fuzz_reply(const ps_slice *parts)
{
    const ps_dialect *dialect = fuzz_model_dialect(parts[0]);
    const ps_slice tools = parts[2].data ? parts[2] : ps_slice_of(TOOLS);
    ps_conversation conversation = {0};
    ps_buffer prompt = {0};
    ps_error error;
    bool has_call = false;
    REQUIRE_OK(ps_json_parse(MESSAGES, strlen(MESSAGES), &conversation.messages, &error));
    if (fuzz_is_utf8(parts[1]) && fuzz_is_utf8(tools) &&
        ps_json_parse(tools.data, tools.size, &conversation.tools, &error) == PS_OK &&
        fuzz_took(ps_conversation_render(dialect, &conversation, &prompt, &error), &error)) {
        pieces whole = parse(dialect, &conversation, &prompt, parts[1], false);
        pieces cut = parse(dialect, &conversation, &prompt, parts[1], true);
        REQUIRE(whole.all.size == cut.all.size);
        REQUIRE(!cut.all.size || !memcmp(whole.all.data, cut.all.data, cut.all.size));
        has_call = whole.has_call;
        ps_buffer_free(&whole.all);
        ps_buffer_free(&cut.all);
    }
    ps_buffer_free(&prompt);
    json_object_put(conversation.messages);
    json_object_put(conversation.tools);
    return has_call;
}
