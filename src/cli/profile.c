/* penstock profile and profile import: makes a profile, prints it and stores it. */
#include "measure/profile/profile.h"

#include <stdio.h>

#include "cli/cli.h"
#include "cli/output.h"
#include "measure/profile/table.h"

static void print_table(const json_object *summary, const char *key, int32_t n_columns)
{
    printf("\n%-16s", key);
    for (int32_t i = 0; i < n_columns; i++)
        printf(" %7s", ps_profile_columns[i].title);
    json_object_object_foreach(ps_json_get(summary, key), name, figures)
    {
        if (!ps_profile_has_time(figures))
            continue;
        printf("\n%-16s", name);
        for (int32_t i = 0; i < n_columns; i++)
            printf(" %7s", ps_profile_cell(figures, &ps_profile_columns[i]).text);
    }
    printf("\n");
}

static void print_summary(const json_object *summary)
{
    ps_buffer heading = {0}, notes = {0};
    ps_profile_write_heading(summary, &heading);
    ps_profile_write_notes(summary, &notes);
    fputs(heading.failed ? "" : heading.data, stdout);
    print_table(summary, "units", PS_UNIT_COLUMNS);
    print_table(summary, "roles", PS_ROLE_COLUMNS);
    printf("\n%s", notes.failed ? "" : notes.data);
    ps_buffer_free(&heading);
    ps_buffer_free(&notes);
}

/* A profile that can't be stored is still printed. */
static ps_status present(const ps_settings *settings, const ps_profile *profile, ps_error *error)
{
    json_object *summary = profile->tracer ? ps_profile_summary(profile) : NULL;
    if (profile->tracer && !summary)
        return PS_FAIL_MEMORY(error);
    const ps_status status =
        settings->output ? ps_profile_store(settings->output, profile, summary, error) : PS_OK;
    if (settings->output && status == PS_OK)
        ps_log(settings, "stored in %s", settings->output);
    if (settings->json)
        ps_output_print(summary ? json_object_get(summary) : ps_profile_describe(&profile->plain));
    else if (summary)
        print_summary(summary);
    else
        printf("Plain: %.3f ms a token.\n%s\n", 1e3 * profile->plain.token_seconds,
               ps_verdict_sentence(&profile->plain.idle).text);
    json_object_put(summary);
    return status;
}

ps_status ps_cli_profile(const ps_settings *settings, ps_error *error)
{
    if (settings->output)
        PS_TRY(ps_profile_prepare_folder(settings->output, error));
    ps_profile profile = {0};
    ps_status status = ps_profile_record(settings, &profile, error);
    if (status == PS_OK)
        status = present(settings, &profile, error);
    ps_profile_release(&profile);
    return status;
}

static ps_status import(const ps_settings *settings, ps_profile *profile, ps_error *error)
{
    PS_TRY(ps_profile_read_plain_run(settings->operands[1], &profile->plain, error));
    PS_TRY(ps_profile_import(settings->operands[0], profile, error));
    if (settings->output)
        PS_TRY(ps_profile_prepare_folder(settings->output, error));
    return present(settings, profile, error);
}

ps_status ps_cli_profile_import(const ps_settings *settings, ps_error *error)
{
    if (settings->n_operands != 2)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "give the trace's CSV file, and then the folder that 'penstock profile "
                       "--no-trace -o DIR' wrote");
    ps_profile profile = {0};
    const ps_status status = import(settings, &profile, error);
    ps_profile_release(&profile);
    return status;
}
