/* The window in the JSON trace format that Perfetto opens. Names of roles need no escapes. */
#include "measure/profile/profile.h"

/* Slices of a track may not overlap, so dispatches that do take further tracks. */
enum { CHARGES_TRACK = 1, FIRST_DISPATCH_TRACK, N_DISPATCH_TRACKS = 16 };

typedef struct {
    const ps_profile *profile;
    ps_buffer *text;
    int32_t n_tracks;
    int64_t free_from_ns[N_DISPATCH_TRACKS];
} writer;

static void name_track(ps_buffer *text, int32_t track, const char *name)
{
    ps_buffer_printf(text,
                     ",\n{\"ph\":\"M\",\"pid\":1,\"tid\":%d,\"name\":\"thread_name\","
                     "\"args\":{\"name\":\"%s\"}}",
                     track, name);
}

static void add_slice(const writer *to, int32_t track, const char *prefix, int32_t role_index,
                      ps_window time)
{
    const ps_role *role = &to->profile->plain.roles[role_index];
    if (time.end_ns > time.start_ns)
        ps_buffer_printf(to->text,
                         ",\n{\"ph\":\"X\",\"pid\":1,\"tid\":%d,\"name\":\"%s%s\",\"cat\":\"%s\","
                         "\"ts\":%.3f,\"dur\":%.3f}",
                         track, prefix, role->name, ps_unit_names[role->unit],
                         (double)(time.start_ns - to->profile->window.start_ns) / 1e3,
                         (double)(time.end_ns - time.start_ns) / 1e3);
}

static void add_dispatch(writer *to, const ps_dispatch *dispatch)
{
    const ps_window window = to->profile->window;
    const ps_window time = {PS_MAX(dispatch->start_ns, window.start_ns),
                            PS_MIN(dispatch->end_ns, window.end_ns)};
    int32_t track = 0;
    while (track < N_DISPATCH_TRACKS - 1 && to->free_from_ns[track] > time.start_ns)
        track++;
    if (track == to->n_tracks)
        name_track(to->text, FIRST_DISPATCH_TRACK + to->n_tracks++, "Dispatches");
    to->free_from_ns[track] = time.end_ns;
    add_slice(to, FIRST_DISPATCH_TRACK + track, "", dispatch->role, time);
}

void ps_profile_write_perfetto(const ps_profile *profile, ps_buffer *text)
{
    writer to = {.profile = profile, .text = text};
    ps_buffer_append_text(text, "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{\"ph\":\"M\","
                                "\"pid\":1,\"name\":\"process_name\","
                                "\"args\":{\"name\":\"Penstock decode\"}}");
    name_track(text, CHARGES_TRACK, "Time as charged");
    int64_t charged_ns = profile->window.start_ns;
    for (size_t i = 0; i < profile->account.n_charges; i++) {
        const ps_charge *charge = &profile->account.charges[i];
        const int32_t role = charge->dispatch->role;
        add_slice(&to, CHARGES_TRACK, "gap before ", role,
                  (ps_window){charge->gap_start_ns, charge->start_ns});
        add_slice(&to, CHARGES_TRACK, "", role, (ps_window){charge->start_ns, charge->end_ns});
        add_dispatch(&to, charge->dispatch);
        charged_ns = charge->end_ns;
    }
    add_slice(&to, CHARGES_TRACK, "", PS_ROLE_LAST_GAP,
              (ps_window){charged_ns, profile->window.end_ns});
    ps_buffer_append_text(text, "\n]}");
}
