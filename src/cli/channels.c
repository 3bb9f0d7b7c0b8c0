#include "cli/channels.h"

#include <stdlib.h>

#include "engine/engine.h"

struct ps_channel_reader {
    ps_dialect *dialect;
    ps_conversation conversation; /* without tools or a message to continue */
    ps_detokenizer *detokenizer;
    ps_reply_parser *parser;
    const ps_engine *engine;
    ps_buffer text;
};

ps_status ps_channel_reader_create(const ps_engine *engine, ps_piece_fn *emit, void *user,
                                   ps_channel_reader **reader, ps_error *error)
{
    *reader = NULL;
    ps_dialect *dialect;
    PS_TRY(ps_dialect_create(engine->chat, engine->tokenizer, &dialect, error));
    const bool has_channels = ps_dialect_describe(dialect).has_channels;
    ps_channel_reader *created = has_channels ? calloc(1, sizeof *created) : NULL;
    if (!created) {
        ps_dialect_destroy(dialect);
        return has_channels ? PS_FAIL_MEMORY(error) : PS_OK;
    }
    created->dialect = dialect;
    created->engine = engine;
    created->detokenizer =
        ps_detokenizer_create(engine->tokenizer, /*continues_text=*/false, /*skip_special=*/true);
    created->parser =
        ps_reply_parser_create(dialect, &created->conversation, &(ps_buffer){0}, emit, user);
    if (!created->detokenizer || !created->parser) {
        ps_channel_reader_destroy(created);
        return PS_FAIL_MEMORY(error);
    }
    *reader = created;
    return PS_OK;
}

void ps_channel_reader_destroy(ps_channel_reader *reader)
{
    if (!reader)
        return;
    ps_reply_parser_destroy(reader->parser);
    ps_detokenizer_destroy(reader->detokenizer);
    ps_dialect_destroy(reader->dialect);
    ps_buffer_free(&reader->text);
    free(reader);
}

static bool pass_text(ps_channel_reader *reader, bool is_special)
{
    ps_buffer *text = &reader->text;
    const bool is_read =
        !text->failed && ps_reply_parser_push(reader->parser, text->data, text->size, is_special);
    ps_buffer_truncate(text, 0);
    return is_read;
}

bool ps_channel_reader_push(ps_channel_reader *reader, int32_t token)
{
    const ps_tokenizer *tokenizer = reader->engine->tokenizer;
    if (token >= 0 && !ps_tokenizer_is_special(tokenizer, token)) {
        ps_detokenizer_push(reader->detokenizer, token, &reader->text);
        return pass_text(reader, /*is_special=*/false);
    }
    ps_detokenizer_finish(reader->detokenizer, &reader->text);
    if (!pass_text(reader, /*is_special=*/false))
        return false;
    if (token < 0)
        return ps_reply_parser_finish(reader->parser);
    ps_tokenizer_token_bytes(tokenizer, token, &reader->text);
    return pass_text(reader, /*is_special=*/true);
}
