/* A summary's figures as text, for the terminal, the page and the report. */
#ifndef PS_MEASURE_PROFILE_TABLE_H
#define PS_MEASURE_PROFILE_TABLE_H

#include "base/json.h"
#include "base/memory.h"

typedef struct {
    const char *key, *title;
    double scale;
    int decimals;
    const char *suffix;
} ps_column;

/* A unit has all, and a role those before PS_ROLE_COLUMNS. */
enum { PS_ROLE_COLUMNS = 8, PS_UNIT_COLUMNS = 12 };
extern const ps_column ps_profile_columns[PS_UNIT_COLUMNS];

typedef struct {
    char text[48];
} ps_cell;

/* "-" for a figure that is absent or null. */
ps_cell ps_profile_cell(const json_object *figures, const ps_column *column);
/* Whether a unit or a role took any time. */
bool ps_profile_has_time(const json_object *figures);

/* A line for each sentence: what ran and its totals; and how to read the table, with warnings. */
void ps_profile_write_heading(const json_object *summary, ps_buffer *text);
void ps_profile_write_notes(const json_object *summary, ps_buffer *text);

#endif
