/* Numbers as text, whatever the locale of a program that embeds the library. */
#ifndef PS_BASE_NUMBERS_H
#define PS_BASE_NUMBERS_H

#include <stdbool.h>

/* Whether the whole text is a decimal number, such as -1.5e3. One too large gives an infinity. */
bool ps_number_parse(const char *text, double *value);

#endif
