/* generate MODEL PROMPT: prints a model's continuation of a text as it is written.
 *
 *     cc generate.c $(pkg-config --cflags --libs penstock) -o generate
 *     ./generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"
 */
#include <penstock.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static ps_status continue_text(ps_engine *engine, const char *text, ps_error *error)
{
    ps_request request = ps_engine_default_request(engine);
    int32_t *prompt;
    if (ps_engine_encode(engine, text, strlen(text), &prompt, &request.n_prompt, error))
        return error->code;
    request.prompt = prompt;
    request.max_tokens = 32;
    request.sampling.temperature = 0;
    ps_request_id id;
    ps_status status = ps_engine_submit(engine, &request, &id, error);
    free(prompt);

    while (status == PS_OK && ps_engine_busy(engine)) {
        const ps_event *events;
        size_t n_events;
        status = ps_engine_step(engine, &events, &n_events, error);
        for (size_t i = 0; i < n_events; i++) {
            fwrite(events[i].text, 1, events[i].text_size, stdout);
            if (events[i].finish == PS_FINISH_ERROR) {
                snprintf(error->message, sizeof error->message, "%s", events[i].error);
                status = PS_ERROR_FORMAT;
            }
        }
        fflush(stdout);
    }
    return status;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL PROMPT\n", argv[0]);
        return 2;
    }
    ps_error error = {PS_ERROR_MEMORY, "out of memory"};
    ps_engine *engine = NULL;
    ps_settings *settings = ps_settings_create();
    const bool failed = !settings || ps_settings_read_environment(settings, &error) ||
                        ps_settings_set(settings, "model", argv[1], &error) ||
                        ps_engine_create(settings, &engine, &error) ||
                        continue_text(engine, argv[2], &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        putchar('\n');
    ps_engine_destroy(engine);
    ps_settings_destroy(settings);
    return failed;
}
