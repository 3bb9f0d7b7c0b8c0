/* Runs scenarios again and again, each time in a new process and with a later allocation failing:
 * once alone, and once with all that follow it. python/test_allocations.py judges the runs.
 *
 * Usage: fail_allocations FILE [all]. FILE holds {"scenarios": [...]}, each with these:
 *
 *     name
 *     settings   names and values, as text
 *     http       a whole request for the server; without it the C API is used
 *     profile    a folder, whose trace is imported in place of either; it needs `loads`
 *     loads      allocations fail while the model loads or the server starts, not in the request
 *
 * Without "all", an allocation fails only if its stack has a call that no failure has passed
 * through yet. Each run prints a line of JSON, and a scenario's first run is untouched. */
#include <execinfo.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scenario.h"
#include "server/json_writer.h"

enum { MAX_FRAMES = 64, MAX_ALLOCATIONS = 1 << 16, HANG_SECONDS = 120 };

/* The linker's names for the ends of the program's own code. */
extern const char __executable_start[], etext[];

typedef struct {
    size_t offsets[MAX_FRAMES]; /* of return addresses, in the program */
    int n_frames;
} call_stack;

/* What a run's process leaves for this one. */
static struct {
    answer first, second;
    call_stack failed;
    bool has_ended;
    long n_held;
    bool is_chosen[MAX_ALLOCATIONS];
    bool is_covered[]; /* by offset */
} * shared;

static long failing_number;
static bool is_lasting;

void answer_printf(answer *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const size_t room = sizeof out->text - out->size;
    const size_t size = vsnprintf(out->text + out->size, room, format, arguments);
    va_end(arguments);
    if (size >= room)
        abort();
    out->size += size;
}

void answer_error(answer *out, const ps_error *error)
{
    out->size = 0;
    answer_printf(out, "%s error: %s", error->code == PS_ERROR_MEMORY ? "memory" : "other",
                  error->message);
}

static call_stack read_stack(void)
{
    void *frames[MAX_FRAMES];
    const int n_frames = backtrace(frames, MAX_FRAMES);
    call_stack stack = {0};
    for (int i = 0; i < n_frames; i++) {
        const size_t offset = (uintptr_t)frames[i] - (uintptr_t)__executable_start;
        if (offset < (size_t)(etext - __executable_start))
            stack.offsets[stack.n_frames++] = offset;
    }
    return stack;
}

/* The untouched run's judge. */
static bool choose_new_calls(long number)
{
    const call_stack stack = read_stack();
    if (number >= MAX_ALLOCATIONS)
        abort();
    for (int i = 0; i < stack.n_frames; i++)
        if (!__atomic_exchange_n(&shared->is_covered[stack.offsets[i]], true, __ATOMIC_RELAXED))
            shared->is_chosen[number] = true;
    return false;
}

static bool fail_in_turn(long number)
{
    if (number == failing_number)
        shared->failed = read_stack();
    return number == failing_number || (is_lasting && number > failing_number);
}

static void play(scenario *self)
{
    shared->first.size = shared->second.size = 0;
    if (self->profile)
        scenario_store_profile(self);
    else
        (self->http ? scenario_use_server : scenario_use_c_api)(self);
}

static void print_run(const char *name, int wait_status, long n_held_before)
{
    ps_buffer out = {0};
    ps_write_object(&out, NULL);
    ps_write_string(&out, "name", name);
    ps_write_integer(&out, "number", failing_number);
    ps_write_boolean(&out, "is_lasting", is_lasting);
    ps_write_boolean(&out, "has_ended", shared->has_ended);
    ps_write_integer(&out, "signal", WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0);
    ps_write_integer(&out, "n_leaked", shared->n_held - n_held_before);
    ps_write_text(&out, "first", shared->first.text, shared->first.size);
    ps_write_text(&out, "second", shared->second.text, shared->second.size);
    ps_write_array(&out, "stack");
    for (int i = 0; i < shared->failed.n_frames; i++)
        ps_write_integer(&out, NULL, (int64_t)shared->failed.offsets[i]);
    ps_write_array_end(&out);
    ps_write_object_end(&out);
    if (out.failed || puts(out.data) == EOF || fflush(stdout) != 0)
        abort();
    ps_buffer_free(&out);
}

/* Returns whether the run came as far as the failing allocation. */
static bool run_in_child(scenario *self, const char *name, long n_held_before)
{
    shared->has_ended = false;
    shared->failed.n_frames = 0;
    const pid_t child = fork();
    if (child == 0) {
        alarm(HANG_SECONDS);
        play(self);
        shared->n_held = allocator_count_held();
        shared->has_ended = true;
        _exit(EXIT_SUCCESS);
    }
    int wait_status;
    if (child < 0 || waitpid(child, &wait_status, 0) != child)
        abort();
    print_run(name, wait_status, n_held_before);
    return shared->failed.n_frames > 0;
}

/* Each child gets a copy of the engine, which must therefore have no threads. */
static ps_status prepare(scenario *self, const json_object *description, ps_error *error)
{
    *self = (scenario){.settings = ps_json_get(description, "settings"),
                       .http = ps_json_get_string(description, "http"),
                       .profile = ps_json_get_string(description, "profile"),
                       .first = &shared->first,
                       .second = &shared->second};
    const bool loads = json_object_get_boolean(ps_json_get(description, "loads"));
    return loads ? PS_OK : scenario_load(self, &self->engine, error);
}

static ps_status sweep(const json_object *description, bool fails_all, ps_error *error)
{
    const char *name = ps_json_get_string(description, "name");
    scenario self;
    /* What libraries allocate once and keep is no leak. */
    PS_TRY(prepare(&self, description, error));
    play(&self);
    const long n_held = allocator_count_held();

    PS_TRY(prepare(&self, description, error));
    memset(shared->is_chosen, false, sizeof shared->is_chosen);
    self.judge = choose_new_calls;
    failing_number = 0;
    run_in_child(&self, name, n_held);
    self.judge = fail_in_turn;
    for (int lasts = 0; lasts < 2; lasts++) {
        is_lasting = lasts;
        for (failing_number = 1; failing_number < MAX_ALLOCATIONS; failing_number++)
            if ((fails_all || shared->is_chosen[failing_number]) &&
                !run_in_child(&self, name, n_held))
                break;
    }
    ps_engine_destroy(self.engine);
    return PS_OK;
}

int main(int argc, char **argv)
{
    static char output[BUFSIZ];
    setvbuf(stdout, output, _IOFBF, sizeof output);
    read_stack(); /* loads the unwinder */
    shared = mmap(NULL, sizeof *shared + (etext - __executable_start), PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        abort();
    ps_error error = {.message = "usage: fail_allocations FILE [all]"};
    json_object *file = NULL;
    bool is_ok = argc >= 2 && ps_json_read_file(argv[1], &file, &error) == PS_OK;
    const json_object *scenarios = ps_json_get(file, "scenarios");
    for (size_t i = 0; is_ok && i < ps_json_length(scenarios); i++)
        is_ok = sweep(json_object_array_get_idx(scenarios, i), argc > 2, &error) == PS_OK;
    if (!is_ok)
        fprintf(stderr, "%s\n", error.message);
    json_object_put(file);
    return !is_ok;
}
