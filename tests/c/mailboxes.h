/* Messages between forked ranks, in memory that they share. */
#ifndef PS_TESTS_MAILBOXES_H
#define PS_TESTS_MAILBOXES_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_RANKS = 4, MOST_MESSAGE_BYTES = 2 << 20 };

typedef struct {
    atomic_bool is_full;
    size_t size;
    char bytes[MOST_MESSAGE_BYTES];
} mailbox;

typedef struct {
    mailbox from_to[MOST_RANKS][MOST_RANKS];
} mailboxes;

static inline void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "expected that %s\n", what);
        abort();
    }
}

/* False once `gives_up` is set. */
static inline bool await_mailbox(const mailbox *box, bool is_full, const atomic_bool *gives_up)
{
    while (box->is_full != is_full && !*gives_up)
        usleep(200);
    return !*gives_up;
}

static inline void post(mailbox *box, const void *bytes, size_t size, const atomic_bool *gives_up)
{
    require(size > 0 && size <= MOST_MESSAGE_BYTES, "a message is neither empty nor too long");
    if (!await_mailbox(box, false, gives_up))
        return;
    box->size = size;
    memcpy(box->bytes, bytes, size);
    box->is_full = true;
}

static inline void fetch(mailbox *box, void *bytes, size_t size, const atomic_bool *gives_up)
{
    if (!await_mailbox(box, true, gives_up))
        return;
    require(box->size == size, "the ranks make the same calls in the same order");
    memcpy(bytes, box->bytes, size);
    box->is_full = false;
}

static inline void gather_by_mail(mailboxes *mail, int rank, int n_ranks, const void *own,
                                  size_t size, void *all, const atomic_bool *gives_up)
{
    for (int peer = 0; peer < n_ranks; peer++)
        post(&mail->from_to[rank][peer], own, size, gives_up);
    for (int peer = 0; peer < n_ranks; peer++)
        fetch(&mail->from_to[peer][rank], (char *)all + peer * size, size, gives_up);
}

#endif
