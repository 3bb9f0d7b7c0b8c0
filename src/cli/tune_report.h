/* The tuner's report as JSON, as CSV and as a table. */
#ifndef PS_CLI_TUNE_REPORT_H
#define PS_CLI_TUNE_REPORT_H

#include "measure/tune.h"

/* A list with the joint case's cell for each vocabulary and batch. */
json_object *ps_tune_report_cells(const ps_tune_report *report);
/* A header, and a row for every cell. */
void ps_tune_report_csv(const ps_tune_report *report, ps_buffer *text);
void ps_tune_report_print(const ps_tune_report *report);

#endif
