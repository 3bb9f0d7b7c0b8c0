#include "cli/progress.h"

#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/system.h"
#include "format/hub.h"

#define CLEAR_TO_END "\033[K"

static int terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

static void draw(const ps_progress *progress, double bytes_per_second)
{
    static const char full[] = "====================";
    const int width = (int)strlen(full);
    const double fraction = (double)progress->done_bytes / (double)progress->total_bytes;
    char line[NAME_MAX + 128];
    snprintf(line, sizeof line, "%3d%% [%-*.*s] %s of %s, %s/s  %s", (int)(100 * fraction), width,
             (int)(width * fraction), full, ps_hub_size_words(progress->done_bytes).text,
             ps_hub_size_words(progress->total_bytes).text,
             ps_hub_size_words((uint64_t)bytes_per_second).text, progress->name);
    /* A line that wrapped could not be drawn over. */
    fprintf(stderr, "\r%.*s" CLEAR_TO_END, terminal_columns() - 1, line);
}

void ps_progress_bar_update(void *user, const ps_progress *progress)
{
    const double redraw_seconds = 0.1;
    const double now = ps_system_seconds();
    ps_progress_bar *bar = user;
    if (progress->ended) {
        fputs("\r" CLEAR_TO_END, stderr);
        *bar = (ps_progress_bar){0};
    } else if (!bar->is_running || progress->done_bytes < bar->start_bytes) {
        *bar = (ps_progress_bar){true, now, now, progress->done_bytes};
        draw(progress, 0);
    } else if (now - bar->drawn_seconds >= redraw_seconds) {
        bar->drawn_seconds = now;
        draw(progress,
             (double)(progress->done_bytes - bar->start_bytes) / (now - bar->start_seconds));
    }
}
