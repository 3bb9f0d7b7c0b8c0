#include "base/numbers.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

bool ps_number_parse(const char *text, double *value)
{
    if (!*text || text[strspn(text, "0123456789+-.eE")])
        return false;
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return false;
    char *end;
    const locale_t previous = uselocale(plain);
    *value = strtod(text, &end);
    uselocale(previous);
    freelocale(plain);
    return !*end;
}
