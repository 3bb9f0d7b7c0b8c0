#include "cli/line_reader.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

enum { HISTORY_LINES = 1000 };

struct ps_line_reader {
    EditLine *editor; /* NULL when the input is no terminal */
    History *history;
    FILE *screen;
};

static const char *prompt_text(EditLine *editor)
{
    (void)editor;
    return "> ";
}

static bool start_editor(ps_line_reader *reader)
{
    setlocale(LC_CTYPE, "C.UTF-8"); /* models read and write UTF-8, whatever the user's locale */
    reader->screen = isatty(STDOUT_FILENO) ? stdout : stderr;
    reader->editor = el_init("penstock", stdin, reader->screen, stderr);
    reader->history = history_init();
    if (!reader->editor || !reader->history)
        return false;
    HistEvent event;
    history(reader->history, &event, H_SETSIZE, HISTORY_LINES);
    history(reader->history, &event, H_SETUNIQUE, 1);
    el_set(reader->editor, EL_HIST, history, reader->history);
    el_set(reader->editor, EL_EDITOR, "emacs");
    el_set(reader->editor, EL_PROMPT, prompt_text);
    el_set(reader->editor, EL_SIGNAL, 1); /* restores the terminal when a signal stops us */
    el_set(reader->editor, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
    return true;
}

ps_line_reader *ps_line_reader_create(void)
{
    ps_line_reader *reader = calloc(1, sizeof *reader);
    if (reader && isatty(STDIN_FILENO) && !start_editor(reader)) {
        ps_line_reader_destroy(reader);
        return NULL;
    }
    return reader;
}

void ps_line_reader_destroy(ps_line_reader *reader)
{
    if (!reader)
        return;
    if (reader->editor)
        el_end(reader->editor);
    if (reader->history)
        history_end(reader->history);
    free(reader);
}

static void drop_suffix(ps_buffer *line, char suffix)
{
    if (line->size > 0 && line->data[line->size - 1] == suffix)
        ps_buffer_truncate(line, line->size - 1);
}

static void read_edited(ps_line_reader *reader, ps_buffer *line, bool *ended)
{
    int count;
    errno = 0;
    const char *text = el_gets(reader->editor, &count);
    if (!text) {
        *ended = errno != EINTR;
        fputc('\n', reader->screen);
        return;
    }
    ps_buffer_append_text(line, text);
    drop_suffix(line, '\n');
    HistEvent event;
    if (line->size > 0)
        history(reader->history, &event, H_ENTER, line->data);
}

static ps_status read_plain(ps_buffer *line, bool *ended, ps_error *error)
{
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    int c;
    while ((c = getchar()) != EOF && c != '\n' && !line->failed) {
        if (line->size == PS_TEXT_FILE_MAX_BYTES)
            return PS_FAIL(error, PS_ERROR_FILE, "standard input: a line is over %d MiB",
                           PS_TEXT_FILE_MAX_BYTES >> 20);
        ps_buffer_append(line, &(char){(char)c}, 1);
        if (line->size == strlen(byte_order_mark) && !strcmp(line->data, byte_order_mark))
            ps_buffer_truncate(line, 0);
    }
    if (ferror(stdin))
        return PS_FAIL(error, PS_ERROR_FILE, "standard input: %s", strerror(errno));
    *ended = c == EOF && line->size == 0;
    drop_suffix(line, '\r');
    return PS_OK;
}

ps_status ps_line_reader_next(ps_line_reader *reader, ps_buffer *line, bool *ended, ps_error *error)
{
    *ended = false;
    ps_buffer_truncate(line, 0);
    if (reader->editor)
        read_edited(reader, line, ended);
    else
        PS_TRY(read_plain(line, ended, error));
    ps_buffer_append(line, "", 0); /* so that an empty line is a string too */
    return line->failed ? PS_FAIL_MEMORY(error) : PS_OK;
}
