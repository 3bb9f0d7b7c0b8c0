/* The grammar of a whole reply. */
#include "text/dialect/internal.h"

ps_status ps_conversation_grammar(const ps_dialect *dialect, const ps_conversation *conversation,
                                  const ps_buffer *prompt, const char *answer, ps_buffer *gbnf,
                                  ps_error *error)
{
    (void)dialect;
    (void)prompt;
    if (ps_calls_are_forced(conversation))
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "tool_choice can't force a call");
    ps_buffer_printf(gbnf, PS_REPLY_RULE " ::= %s\n", answer);
    return gbnf->failed ? PS_FAIL_MEMORY(error) : PS_OK;
}
