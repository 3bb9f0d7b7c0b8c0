/* penstock run: a chat in the terminal. Each turn submits the whole conversation, and the prefix
 * cache spares the engine the earlier ones. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/line_reader.h"
#include "cli/turn.h"
#include "engine/ranks/world.h"

#define HINT "Ctrl-C ends a reply, /clear starts afresh, and /exit or Ctrl-D leaves."

typedef struct {
    const ps_settings *settings;
    ps_engine *engine;
    ps_line_reader *reader;
    json_object *messages; /* NULL for a model without a template: each line then stands alone */
    size_t n_opening;      /* messages that /clear keeps */
    bool is_interactive;
    int n_refused;
} chat;

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal_number)
{
    (void)signal_number;
    interrupted = 1;
}

static void on_interrupt(void (*handler)(int), int flags)
{
    const struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
    interrupted = 0;
    sigaction(SIGINT, &action, NULL);
}

static void keep_messages(chat *session, size_t count)
{
    const size_t length = ps_json_length(session->messages);
    if (length > count)
        json_object_array_del_idx(session->messages, count, length - count);
}

static void refuse_turn(chat *session, const ps_error *reason)
{
    session->n_refused++;
    ps_log(session->settings, "penstock: %s%s", reason->message,
           reason->code == PS_ERROR_CONTEXT ? "; send less, or /clear the conversation" : "");
}

/* A turn that is refused leaves the conversation as it was. Only a failure of the device, the model
 * or the output ends the chat. */
static ps_status take_turn(chat *session, const ps_buffer *line, ps_error *error)
{
    const size_t n_before = ps_json_length(session->messages);
    const ps_turn_options options = {
        .is_chat = session->messages != NULL, .print = true, .interrupted = &interrupted};
    ps_turn turn = {0};

    on_interrupt(note_interrupt, SA_RESTART);
    ps_status status = ps_turn_encode(session->engine, session->messages, line, &turn, error);
    const bool was_encoded = status == PS_OK;
    if (was_encoded)
        status = ps_turn_generate(session->engine, &options, &turn, error);

    if (status == PS_OK) {
        ps_turn_log_summary(&turn, session->engine, session->settings);
        if (turn.tokens.count == 0)
            keep_messages(session, n_before);
        else if (session->messages)
            ps_messages_add(session->messages, "assistant", &turn.text);
    } else if (!was_encoded || status == PS_ERROR_CONTEXT || status == PS_ERROR_ARGUMENT) {
        refuse_turn(session, error);
        keep_messages(session, n_before);
        status = PS_OK;
    }
    ps_turn_free(&turn);
    return status;
}

static bool is_blank(const char *text)
{
    return text[strspn(text, " \t")] == '\0';
}

static bool is_command(const ps_buffer *line, const char *name)
{
    return !strncmp(line->data, name, strlen(name)) && is_blank(line->data + strlen(name));
}

static void end_with_rank(void *terminal, const ps_error *error)
{
    if (terminal)
        tcsetattr(STDIN_FILENO, TCSANOW, terminal);
    fprintf(stderr, "%spenstock: %s\n", terminal ? "\n" : "", error->message);
    _exit(EXIT_FAILURE);
}

/* A lost rank can't wait for the next turn: Open MPI would soon end this process without a word. */
static ps_status read_line(chat *session, ps_buffer *line, bool *ended, ps_error *error)
{
    ps_world *world = session->settings->world;
    struct termios terminal;
    if (world)
        ps_world_set_alarm(world, end_with_rank,
                           tcgetattr(STDIN_FILENO, &terminal) == 0 ? &terminal : NULL);
    const ps_status status = ps_line_reader_next(session->reader, line, ended, error);
    if (world)
        ps_world_set_alarm(world, NULL, NULL);
    return status;
}

static ps_status converse(chat *session, ps_buffer *line, ps_error *error)
{
    for (;;) {
        /* Ctrl-C drops a half-typed line. While a pipe is silent, it ends the program. */
        on_interrupt(session->is_interactive ? note_interrupt : SIG_DFL, 0);
        bool ended;
        PS_TRY(read_line(session, line, &ended, error));
        if (ended || is_command(line, "/exit"))
            return PS_OK;
        if (is_command(line, "/clear"))
            keep_messages(session, session->n_opening);
        else if (!is_blank(line->data))
            PS_TRY(take_turn(session, line, error));
    }
}

static ps_status start(chat *session, ps_error *error)
{
    PS_TRY(ps_engine_create(session->settings, &session->engine, error));
    PS_TRY(ps_messages_start(session->engine, session->settings, &session->messages, error));
    session->n_opening = ps_json_length(session->messages);
    session->reader = ps_line_reader_create();
    if (!session->reader)
        return PS_FAIL_MEMORY(error);
    if (session->is_interactive)
        ps_log(session->settings, HINT);
    return PS_OK;
}

ps_status ps_cli_run(const ps_settings *settings, ps_error *error)
{
    chat session = {.settings = settings, .is_interactive = isatty(STDIN_FILENO)};
    ps_buffer line = {0};
    ps_status status = start(&session, error);
    if (status == PS_OK)
        status = converse(&session, &line, error);
    /* A person has seen the refusals, but a script needs the exit status. */
    if (status == PS_OK && session.n_refused > 0 && !session.is_interactive)
        status = PS_FAIL(error, PS_ERROR_FORMAT, "%d of the turns got no reply", session.n_refused);
    ps_buffer_free(&line);
    ps_line_reader_destroy(session.reader);
    json_object_put(session.messages);
    ps_engine_destroy(session.engine);
    return status;
}
