#include "format/gguf.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static const char EXTENSION[] = ".gguf";
static const char PARTS[] = "-00000-of-00000"; /* before the extension; a 0 is any digit */
enum { PART_DIGITS = 5, ENDING_SIZE = sizeof PARTS - 1 + sizeof EXTENSION - 1 };

bool ps_gguf_has_extension(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot && strcasecmp(dot, EXTENSION) == 0;
}

bool ps_path_is_gguf(const char *path)
{
    if (ps_path_is_folder(path))
        return false;
    if (ps_gguf_has_extension(path))
        return true;
    char magic[4];
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not hang */
    if (file < 0)
        return false;
    const bool has_magic = pread(file, magic, sizeof magic, 0) == sizeof magic &&
                           memcmp(magic, "GGUF", sizeof magic) == 0;
    close(file);
    return has_magic;
}

int32_t ps_gguf_name_parts(const char *name, int32_t *part)
{
    const size_t size = strlen(name);
    if (part)
        *part = 0;
    if (size < ENDING_SIZE || !ps_gguf_has_extension(name))
        return 0;
    const char *ending = name + size - ENDING_SIZE;
    for (size_t i = 0; PARTS[i]; i++)
        if (PARTS[i] == '0' ? ending[i] < '0' || ending[i] > '9' : ending[i] != PARTS[i])
            return 0;
    const long number = strtol(ending + 1, NULL, 10);
    const long count = strtol(ending + sizeof PARTS - 1 - PART_DIGITS, NULL, 10);
    if (number < 1 || number > count)
        return 0;
    if (part)
        *part = (int32_t)number;
    return (int32_t)count;
}

ps_path ps_gguf_part_name(const char *name, int32_t part)
{
    ps_path path;
    snprintf(path.text, sizeof path.text, "%s", name);
    if (ps_gguf_name_parts(path.text, NULL)) {
        char *digits = path.text + strlen(path.text) - ENDING_SIZE + 1;
        for (int i = PART_DIGITS - 1; i >= 0; i--, part /= 10)
            digits[i] = (char)('0' + part % 10);
    }
    return path;
}
