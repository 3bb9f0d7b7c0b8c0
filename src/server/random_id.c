#include "server/random_id.h"

#include "base/system.h"

void ps_random_id(char *id, size_t size)
{
    static const char letters[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    enum { N_LETTERS = sizeof letters - 1, LETTERS_PER_DRAW = 8 };
    uint64_t bits = 0;
    for (size_t i = 0; i + 1 < size; i++, bits /= N_LETTERS) {
        if (i % LETTERS_PER_DRAW == 0)
            bits = ps_system_random();
        id[i] = letters[bits % N_LETTERS];
    }
    id[size - 1] = '\0';
}
