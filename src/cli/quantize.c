/* penstock quantize: writes a model in MLX's affine format, and prints its folder. */
#include "models/quantize.h"
#include "cli/cli.h"
#include "format/gguf.h"
#include "format/hub.h"
#include "format/weight.h"

static volatile sig_atomic_t stop_requested;

static void request_stop(int signal_number)
{
    (void)signal_number;
    stop_requested = 1;
}

/* The signals that end a program now end the work, which then removes its files. */
static void catch_signals(void)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < PS_COUNT(signals); i++)
        if (signal(signals[i], request_stop) == SIG_IGN)
            signal(signals[i], SIG_IGN); /* as under nohup */
}

ps_status ps_cli_quantize(const ps_settings *settings, ps_error *error)
{
    if (!settings->output || !*settings->output)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no folder to write; name one with -o DIR");
    PS_TRY(ps_weight_check_affine(settings->bits, settings->group_size, error));
    ps_path folder;
    PS_TRY(ps_hub_resolve(settings, settings->model, &folder, error));
    if (ps_path_is_gguf(folder.text))
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "%s: quantize reads safetensors checkpoints; a GGUF file runs as it is",
                       folder.text);
    catch_signals();
    PS_TRY(ps_quantize(settings, folder.text, &stop_requested, error));
    puts(settings->output);
    return PS_OK;
}
