/* Importing a trace and storing its profile, as `penstock profile import -o` does. */
#include "measure/profile/profile.h"
#include "base/file.h"
#include "scenario.h"

static ps_status import_and_store(const char *folder, const char *output, ps_profile *profile,
                                  ps_error *error)
{
    PS_TRY(ps_profile_read_plain_run(folder, &profile->plain, error));
    PS_TRY(ps_profile_import(ps_path_join(folder, "trace.csv").text, profile, error));
    json_object *summary = ps_profile_summary(profile);
    const ps_status status =
        summary ? ps_profile_store(output, profile, summary, error) : PS_FAIL_MEMORY(error);
    json_object_put(summary);
    return status;
}

void scenario_store_profile(scenario *self)
{
    static const char *const names[] = {"run.json", "summary.json", "profile.html", "trace.json"};
    const ps_path output = ps_path_join(self->profile, "stored");
    ps_profile profile = {0};
    ps_error error;
    ps_status status = ps_profile_prepare_folder(output.text, &error);
    allocator_set_judge(self->judge);
    if (status == PS_OK)
        status = import_and_store(self->profile, output.text, &profile, &error);
    allocator_set_judge(NULL);
    ps_profile_release(&profile);
    answer_printf(self->first, "stored ");
    for (size_t i = 0; status == PS_OK && i < PS_COUNT(names); i++) {
        ps_buffer text = {0};
        status = ps_file_read_text(ps_path_join(output.text, names[i]).text, &text, &error);
        if (status == PS_OK)
            answer_printf(self->first, "%s", text.data);
        ps_buffer_free(&text);
    }
    if (status != PS_OK)
        answer_error(self->first, &error);
}
