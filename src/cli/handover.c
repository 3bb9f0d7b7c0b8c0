#include "cli/handover.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/setting.h"

#define DESCRIPTOR_VARIABLE "PMI_FD"

bool ps_handover_send(int socket, const void *bytes, size_t size)
{
    return size == 0 || send(socket, bytes, size, 0) == (ssize_t)size;
}

bool ps_handover_receive(int socket, void *bytes, size_t size)
{
    return size == 0 || recv(socket, bytes, size, MSG_WAITALL) == (ssize_t)size;
}

/* It may be NULL. */
static bool send_text(int socket, const char *text)
{
    const size_t size = text ? strlen(text) + 1 : 0;
    return ps_handover_send(socket, &size, sizeof size) && ps_handover_send(socket, text, size);
}

static bool receive_text(int socket, ps_arena *memory, char **text)
{
    size_t size = 0;
    if (!ps_handover_receive(socket, &size, sizeof size))
        return false;
    *text = size ? ps_arena_alloc(memory, size, 1) : NULL;
    return !size || (*text && ps_handover_receive(socket, *text, size));
}

/* ---- Settings ---- */

/* 0 for a type that has pointers. */
static size_t plain_bytes(ps_setting_type type)
{
    switch (type) {
    case PS_SETTING_BOOLEAN:
        return sizeof(bool);
    case PS_SETTING_CHOICE:
    case PS_SETTING_CHOICE_SET:
        return sizeof(int);
    case PS_SETTING_INTEGER:
    case PS_SETTING_SIZE:
        return sizeof(int64_t);
    case PS_SETTING_OPTIONAL_INTEGER:
        return sizeof(ps_optional_integer);
    case PS_SETTING_OPTIONAL_REAL:
        return sizeof(ps_optional_real);
    default:
        return 0;
    }
}

bool ps_handover_send_settings(int socket, const ps_settings *settings)
{
    for (const ps_setting *row = ps_setting_table; row->name; row++) {
        const void *member = (const char *)settings + row->offset;
        if (row->type == PS_SETTING_TEXT
                ? !send_text(socket, *(const char *const *)member)
                : !ps_handover_send(socket, member, plain_bytes(row->type)))
            return false;
    }
    return true;
}

bool ps_handover_receive_settings(int socket, ps_settings *settings)
{
    for (const ps_setting *row = ps_setting_table; row->name; row++) {
        void *member = (char *)settings + row->offset;
        if (row->type == PS_SETTING_TEXT
                ? !receive_text(socket, settings->text, (char **)member)
                : !ps_handover_receive(socket, member, plain_bytes(row->type)))
            return false;
    }
    return true;
}

/* ---- A place in a job ---- */

/* One byte, with room for a descriptor beside it. */
typedef struct {
    struct msghdr message;
    struct iovec part;
    char byte;
    _Alignas(struct cmsghdr) char control[64];
} envelope;

static struct msghdr *prepare(envelope *self, bool has_descriptor)
{
    *self = (envelope){.part = {&self->byte, 1}};
    self->message = (struct msghdr){.msg_iov = &self->part,
                                    .msg_iovlen = 1,
                                    .msg_control = has_descriptor ? self->control : NULL,
                                    .msg_controllen = has_descriptor ? CMSG_SPACE(sizeof(int)) : 0};
    return &self->message;
}

bool ps_handover_send_place(int socket, const ps_settings *settings)
{
    const char *number;
    if (ps_settings_variable(settings, DESCRIPTOR_VARIABLE, &number, &(ps_error){0}) != PS_OK)
        return false;
    for (char *const *entry = ps_settings_environment(); *entry; entry++)
        if (!send_text(socket, *entry))
            return false;
    envelope sent;
    struct msghdr *message = prepare(&sent, number != NULL);
    struct cmsghdr *control = CMSG_FIRSTHDR(message);
    if (number && control) {
        const int descriptor = (int)strtol(number, NULL, 10);
        control->cmsg_len = CMSG_LEN(sizeof descriptor);
        control->cmsg_level = SOL_SOCKET;
        control->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(control), &descriptor, sizeof descriptor);
    }
    return send_text(socket, NULL) && sendmsg(socket, message, 0) == 1;
}

static bool receive_environment(int socket, ps_arena *memory)
{
    for (char *entry; receive_text(socket, memory, &entry);) {
        if (!entry)
            return true;
        char *equals = strchr(entry, '=');
        if (equals) {
            *equals = '\0';
            setenv(entry, equals + 1, true);
        }
    }
    return false;
}

bool ps_handover_receive_place(int socket)
{
    ps_arena memory = {0};
    const bool has_environment = receive_environment(socket, &memory);
    ps_arena_free(&memory);
    envelope received;
    struct msghdr *message = prepare(&received, true);
    if (!has_environment || recvmsg(socket, message, 0) != 1)
        return false;
    const struct cmsghdr *control = CMSG_FIRSTHDR(message);
    if (!control)
        return true;
    int descriptor;
    char number[16];
    memcpy(&descriptor, CMSG_DATA(control), sizeof descriptor);
    snprintf(number, sizeof number, "%d", descriptor);
    return setenv(DESCRIPTOR_VARIABLE, number, true) == 0;
}
