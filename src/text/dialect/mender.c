#include "text/dialect/mender.h"

#include <ctype.h>
#include <stdlib.h>

#include "text/dialect/internal.h"

static void put(ps_mender *mender, const char *text)
{
    ps_buffer_append_text(mender->out, text);
}

void ps_json_escape(ps_buffer *out, ps_slice text)
{
    static const char plain[] = "\"\\\n\r\t", escaped[] = "\"\\nrt";
    for (size_t i = 0; i < text.size; i++) {
        const char *known = memchr(plain, text.data[i], strlen(plain));
        if (known)
            ps_buffer_append(out, (char[]){'\\', escaped[known - plain]}, 2);
        else if ((unsigned char)text.data[i] < ' ')
            ps_buffer_printf(out, "\\u%04x", (unsigned)text.data[i]);
        else
            ps_buffer_append(out, &text.data[i], 1);
    }
}

/* ---- Bare words ---- */

static bool skip_one_of(ps_slice word, size_t *at, const char *bytes)
{
    const bool is_there = *at < word.size && memchr(bytes, word.data[*at], strlen(bytes));
    *at += is_there;
    return is_there;
}

static bool skip_digits(ps_slice word, size_t *at)
{
    const size_t start = *at;
    while (*at < word.size && isdigit((unsigned char)word.data[*at]))
        ++*at;
    return *at > start;
}

static bool is_number(ps_slice word)
{
    size_t at = 0;
    skip_one_of(word, &at, "-");
    if (!skip_one_of(word, &at, "0") && !skip_digits(word, &at))
        return false;
    if (skip_one_of(word, &at, ".") && !skip_digits(word, &at))
        return false;
    if (!skip_one_of(word, &at, "eE"))
        return at == word.size;
    skip_one_of(word, &at, "+-");
    return skip_digits(word, &at) && at == word.size;
}

ps_json_type ps_json_read_word(ps_slice *word)
{
    static const char *const words[] = {"null", "None", "true", "True", "false", "False"};
    for (size_t i = 0; i < PS_COUNT(words); i++)
        if (word->size == strlen(words[i]) && !memcmp(word->data, words[i], word->size)) {
            *word = ps_slice_of(words[i - i % 2]);
            return i < 2 ? PS_JSON_NULL : PS_JSON_BOOLEAN;
        }
    return is_number(*word) ? PS_JSON_NUMBER : PS_JSON_STRING;
}

static bool is_word_byte(const ps_mender *mender, char byte)
{
    if (byte == ' ')
        return mender->in_key;
    return (unsigned char)byte > ' ' && !strchr(",:[]{}\"<", byte);
}

/* ---- Keys and values ---- */

/* False when neither may start here. */
static bool begin_item(ps_mender *mender)
{
    if (mender->state != PS_MENDER_BEFORE_VALUE && mender->state != PS_MENDER_BEFORE_KEY)
        return false;
    mender->in_key = mender->state == PS_MENDER_BEFORE_KEY;
    put(mender, mender->owes_comma ? ", " : "");
    mender->owes_comma = false;
    return true;
}

static void end_item(ps_mender *mender)
{
    if (mender->in_key)
        mender->state = PS_MENDER_BEFORE_COLON;
    else
        mender->state = mender->depth ? PS_MENDER_AFTER_VALUE : PS_MENDER_DONE;
    mender->in_key = false;
}

static void end_word(ps_mender *mender)
{
    ps_slice word = ps_slice_of_buffer(&mender->word);
    while (word.size && word.data[word.size - 1] == ' ')
        word.size--;
    const bool is_string = mender->in_key || ps_json_read_word(&word) == PS_JSON_STRING;
    put(mender, is_string ? "\"" : "");
    ps_json_escape(mender->out, word);
    put(mender, is_string ? "\"" : "");
    mender->has_mended |= is_string;
    mender->out->failed |= mender->word.failed;
    ps_buffer_free(&mender->word);
    end_item(mender);
}

/* ---- Strings ---- */

bool ps_mender_open_string(ps_mender *mender)
{
    if (!begin_item(mender))
        return false;
    put(mender, "\"");
    mender->quote = 0;
    mender->state = PS_MENDER_IN_STRING;
    return true;
}

enum { UNIT_SIZE = 6 }; /* \uXXXX */

/* Replaces the high surrogate that is held, and keeps what follows it. */
static void replace_surrogate(ps_mender *mender)
{
    put(mender, PS_REPLACEMENT_CHARACTER);
    mender->escape_size -= UNIT_SIZE;
    memmove(mender->escape, mender->escape + UNIT_SIZE, mender->escape_size);
    mender->has_mended = true;
}

/* What is held was no escape, so its backslash stands for itself. */
static void abandon_escape(ps_mender *mender)
{
    if (mender->escape_size >= UNIT_SIZE)
        replace_surrogate(mender);
    ps_json_escape(mender->out, (ps_slice){mender->escape, mender->escape_size});
    mender->has_mended |= mender->escape_size > 0;
    mender->escape_size = 0;
}

static void end_unit(ps_mender *mender)
{
    char digits[5] = {0};
    memcpy(digits, mender->escape + mender->escape_size - 4, 4);
    const long block = strtol(digits, NULL, 16) & 0xfc00;
    const bool is_high = block == 0xd800, is_low = block == 0xdc00;
    if (is_low != (mender->escape_size > UNIT_SIZE))
        replace_surrogate(mender);
    if (is_high)
        return;
    ps_buffer_append(mender->out, mender->escape, mender->escape_size);
    mender->escape_size = 0;
}

/* False when the byte is no part of the escape that is held. */
static bool continue_escape(ps_mender *mender, char byte)
{
    const size_t at = mender->escape_size % UNIT_SIZE;
    if (at == 0 ? byte == '\\' : at == 1 ? byte == 'u' : isxdigit((unsigned char)byte)) {
        mender->escape[mender->escape_size++] = byte;
        if (at == UNIT_SIZE - 1)
            end_unit(mender);
        return true;
    }
    if (at != 1 || !byte || !strchr("\"'\\/bfnrt", byte))
        return false;
    mender->escape_size--;
    abandon_escape(mender);
    put(mender, byte == '\'' ? "" : "\\");
    ps_buffer_append(mender->out, &byte, 1);
    return true;
}

void ps_mender_close_string(ps_mender *mender)
{
    abandon_escape(mender);
    put(mender, "\"");
    end_item(mender);
}

static void push_in_string(ps_mender *mender, char byte)
{
    if (mender->escape_size && continue_escape(mender, byte))
        return;
    if (mender->escape_size)
        abandon_escape(mender);
    if (mender->quote && byte == '\\')
        mender->escape[mender->escape_size++] = byte;
    else if (mender->quote && byte == mender->quote)
        ps_mender_close_string(mender);
    else
        ps_json_escape(mender->out, (ps_slice){&byte, 1});
}

/* ---- Structure ---- */

static bool open_container(ps_mender *mender, char byte)
{
    if (mender->state != PS_MENDER_BEFORE_VALUE || mender->depth == PS_MENDER_MAX_DEPTH)
        return false;
    begin_item(mender);
    ps_buffer_append(mender->out, &byte, 1);
    mender->closers[mender->depth++] = byte == '{' ? '}' : ']';
    mender->state = byte == '{' ? PS_MENDER_BEFORE_KEY : PS_MENDER_BEFORE_VALUE;
    return true;
}

static bool in_object(const ps_mender *mender)
{
    return mender->depth && mender->closers[mender->depth - 1] == '}';
}

static void close_container(ps_mender *mender)
{
    const bool lacks_colon = mender->state == PS_MENDER_BEFORE_COLON;
    if (lacks_colon || (mender->state == PS_MENDER_BEFORE_VALUE && in_object(mender))) {
        put(mender, lacks_colon ? ": null" : "null");
        mender->has_mended = true;
    }
    mender->has_mended |= mender->owes_comma;
    mender->owes_comma = false;
    ps_buffer_append(mender->out, &mender->closers[--mender->depth], 1);
    end_item(mender);
}

static bool push_between_items(ps_mender *mender, char byte)
{
    if (byte == '{' || byte == '[')
        return open_container(mender, byte);
    if (byte == '"' || byte == '\'') {
        if (!ps_mender_open_string(mender))
            return false;
        mender->quote = byte;
        mender->has_mended |= byte == '\'';
    } else if (mender->depth && byte == mender->closers[mender->depth - 1]) {
        close_container(mender);
    } else if (byte == ':' && mender->state == PS_MENDER_BEFORE_COLON) {
        put(mender, ": ");
        mender->state = PS_MENDER_BEFORE_VALUE;
    } else if (byte == ',' && mender->state == PS_MENDER_AFTER_VALUE) {
        mender->owes_comma = true;
        mender->state = in_object(mender) ? PS_MENDER_BEFORE_KEY : PS_MENDER_BEFORE_VALUE;
    } else if (is_word_byte(mender, byte) && begin_item(mender)) {
        ps_buffer_append(&mender->word, &byte, 1);
        mender->state = PS_MENDER_IN_WORD;
    } else {
        return false;
    }
    return true;
}

bool ps_mender_push(ps_mender *mender, char byte)
{
    if (mender->state == PS_MENDER_IN_STRING) {
        push_in_string(mender, byte);
        return true;
    }
    if (mender->state == PS_MENDER_IN_WORD && is_word_byte(mender, byte)) {
        ps_buffer_append(&mender->word, &byte, 1);
        return true;
    }
    if (mender->state == PS_MENDER_IN_WORD)
        end_word(mender);
    return ps_is_blank(byte) || push_between_items(mender, byte);
}

void ps_mender_close(ps_mender *mender)
{
    if (mender->state == PS_MENDER_IN_WORD)
        end_word(mender);
    mender->has_mended |= mender->state != PS_MENDER_DONE;
    if (mender->state == PS_MENDER_IN_STRING)
        ps_mender_close_string(mender);
    while (mender->depth)
        close_container(mender);
    mender->state = PS_MENDER_DONE;
}
