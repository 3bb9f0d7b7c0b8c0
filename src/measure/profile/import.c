/* Reading the kernel traces that rocprofv3 and Nsight Systems write as CSV. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/encoding.h"
#include "measure/profile/profile.h"

enum { MOST_COLUMNS = 64, MOST_LINE_BYTES = 1 << 16, MOST_LINES_BEFORE_HEADER = 100 };
enum { START, END, NAME, N_COLUMNS };

typedef struct {
    const char *tracer;
    const char *columns[N_COLUMNS]; /* a time's name may have its unit after it: "Start (us)" */
    bool has_durations;             /* in place of ends */
    const char *copy_prefix;        /* of the names of the runtime's copies and fills */
} trace_format;

static const trace_format FORMATS[] = {
    {"rocprofv3", {"Start_Timestamp", "End_Timestamp", "Kernel_Name"}, false, "__amd_rocclr_"},
    {"Nsight Systems", {"Start", "Duration", "Name"}, true, "[CUDA mem"},
};

/* Every step ends with the sampler's kernel of this name. */
static const char LAST_KERNEL[] = "draw";

typedef struct {
    char text[MOST_LINE_BYTES];
    int32_t line;
    char *fields[MOST_COLUMNS];
    int32_t n_fields;

    /* From the header */
    const trace_format *format;
    int32_t n_header_fields, places[N_COLUMNS];
    int64_t unit_ns[N_COLUMNS];

    /* Of the kernel that starts last */
    ps_dispatch last;
    bool last_ends_a_step;
} reader;

/* Cuts the line into fields and takes off their quotes, in place. */
static ps_status split_line(reader *file, ps_error *error)
{
    const char *from = file->text + ps_encoding_mark_size(file->text, strlen(file->text));
    char *to = file->text;
    bool is_quoted = false;
    file->fields[0] = to;
    file->n_fields = 1;
    for (; *from && *from != '\n' && *from != '\r'; from++) {
        if (*from == '"' && !(is_quoted && from[1] == '"')) {
            is_quoted = !is_quoted;
        } else if (*from == ',' && !is_quoted) {
            if (file->n_fields == MOST_COLUMNS)
                return PS_FAIL(error, PS_ERROR_FORMAT, "it has over %d fields", MOST_COLUMNS);
            *to++ = '\0';
            file->fields[file->n_fields++] = to;
        } else {
            from += *from == '"';
            *to++ = *from;
        }
    }
    *to = '\0';
    return is_quoted ? PS_FAIL(error, PS_ERROR_FORMAT, "a quote is not closed") : PS_OK;
}

/* Nanoseconds in the unit of a column with this title, or 0 if it is another column. */
static int64_t unit_of(const char *title, const char *column)
{
    static const struct {
        const char *suffix;
        int64_t ns;
    } units[] = {{"", 1},         {" (ns)", 1},       {" (us)", 1000},     {" (μs)", 1000},
                 {" (µs)", 1000}, {" (ms)", 1000000}, {" (s)", 1000000000}};
    const size_t size = strlen(column);
    for (size_t i = 0; i < PS_COUNT(units) && !strncasecmp(title, column, size); i++)
        if (!strcmp(title + size, units[i].suffix))
            return units[i].ns;
    return 0;
}

static bool read_header(reader *file, const trace_format *format)
{
    for (int32_t column = 0; column < N_COLUMNS; column++) {
        int32_t place = 0;
        while (place < file->n_fields && !unit_of(file->fields[place], format->columns[column]))
            place++;
        if (place == file->n_fields)
            return false;
        file->places[column] = place;
        file->unit_ns[column] = unit_of(file->fields[place], format->columns[column]);
    }
    file->n_header_fields = file->n_fields;
    return true;
}

static ps_status read_time(const reader *file, int32_t column, int64_t *time_ns, ps_error *error)
{
    const char *field = file->fields[file->places[column]];
    char *end;
    const long double value = strtold(field, &end) * (long double)file->unit_ns[column];
    if (end == field || end[strspn(end, " ")] != '\0' || !(value >= 0 && value < 0x1p62L))
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s is \"%.40s\", which is no time",
                       file->format->columns[column], field);
    *time_ns = llroundl(value);
    return PS_OK;
}

static ps_status read_row(reader *file, ps_trace *trace, ps_error *error)
{
    if (file->n_fields != file->n_header_fields)
        return PS_FAIL(error, PS_ERROR_FORMAT, "it has %d fields, and the header has %d",
                       file->n_fields, file->n_header_fields);
    int64_t start_ns, end_ns;
    PS_TRY(read_time(file, START, &start_ns, error));
    PS_TRY(read_time(file, END, &end_ns, error));
    end_ns += file->format->has_durations ? start_ns : 0;
    if (end_ns < start_ns)
        return PS_FAIL(error, PS_ERROR_FORMAT, "the kernel ends before it starts");
    const char *name = file->fields[file->places[NAME]], *prefix = file->format->copy_prefix;
    const bool is_copy = !strncmp(name, prefix, strlen(prefix));
    if (trace->count == PS_TRACE_MAX_DISPATCHES)
        return PS_FAIL(error, PS_ERROR_MEMORY, "a trace holds at most %d dispatches",
                       PS_TRACE_MAX_DISPATCHES);
    ps_dispatch *added = ps_trace_add(trace, start_ns, end_ns, is_copy ? NULL : name);
    if (!added)
        return PS_FAIL_MEMORY(error);
    added->line = file->line;
    if (!is_copy && start_ns >= file->last.start_ns) {
        file->last = *added;
        file->last_ends_a_step = strstr(name, LAST_KERNEL) != NULL;
    }
    return PS_OK;
}

/* Nsight prints notices before its header. */
static ps_status read_line(reader *file, ps_trace *trace, ps_error *error)
{
    if (strlen(file->text) == MOST_LINE_BYTES - 1)
        return PS_FAIL(error, PS_ERROR_FORMAT, "it is over %d bytes long", MOST_LINE_BYTES - 2);
    if (file->text[strspn(file->text, " ,\r\n")] == '\0')
        return PS_OK;
    const ps_status status = split_line(file, error);
    if (file->format)
        return status == PS_OK ? read_row(file, trace, error) : status;
    for (size_t i = 0; i < PS_COUNT(FORMATS) && !file->format && status == PS_OK; i++)
        file->format = read_header(file, &FORMATS[i]) ? &FORMATS[i] : NULL;
    return PS_OK;
}

static ps_status read_lines(FILE *stream, reader *file, ps_trace *trace, ps_error *error)
{
    while ((file->format || file->line <= MOST_LINES_BEFORE_HEADER) && file->line < INT32_MAX &&
           fgets(file->text, sizeof file->text, stream)) {
        file->line++;
        if (read_line(file, trace, error) != PS_OK)
            return ps_error_prefix(error, "line %d", file->line);
    }
    if (ferror(stream))
        return PS_FAIL(error, PS_ERROR_FILE, "%s", strerror(errno));
    if (!file->format)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "line 1: expected the header of rocprofv3's kernel trace or of Nsight's "
                       "cuda_gpu_trace, in UTF-8 with commas, with up to %d fields and after at "
                       "most %d other lines",
                       MOST_COLUMNS, MOST_LINES_BEFORE_HEADER);
    if (file->last.line && !file->last_ends_a_step)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "line %d: the last kernel isn't the sampler's, so the trace is cut short or "
                       "of another program",
                       file->last.line);
    return PS_OK;
}

static ps_status import_stream(FILE *stream, reader *file, ps_profile *profile, ps_error *error)
{
    PS_TRY(read_lines(stream, file, &profile->trace, error));
    profile->tracer = file->format->tracer;
    profile->trace_idle = (ps_verdict){PS_IDLE_UNKNOWN, .reason = "the trace was imported"};
    PS_TRY(ps_profile_match_trace(&profile->plain, &profile->trace, &profile->window, error));
    profile->window.end_ns = PS_MAX(profile->window.end_ns, profile->window.start_ns);
    return ps_account_for(&profile->trace, profile->window, &profile->account, error);
}

ps_status ps_profile_import(const char *path, ps_profile *profile, ps_error *error)
{
    FILE *stream = fopen(path, "re");
    if (!stream && errno == ENOMEM)
        return PS_FAIL_MEMORY(error);
    if (!stream)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path, strerror(errno));
    reader *file = calloc(1, sizeof *file);
    const ps_status status =
        file ? import_stream(stream, file, profile, error) : PS_FAIL_MEMORY(error);
    free(file);
    fclose(stream);
    return status == PS_OK ? PS_OK : ps_error_prefix(error, "%s", path);
}
