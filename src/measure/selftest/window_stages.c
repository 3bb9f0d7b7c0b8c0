/* The conformance suite's stage for attention with a window, whose pages a sequence uses again. */
#include "measure/selftest/session.h"

enum { CHUNK_ROWS = 11, ROWS_BESIDE_EDGE = 3, WIDEST_WINDOW = 2 * PS_PAGE_TOKENS };

/* The fewest window pages that hold a chunk and its windows, wherever it starts. */
static int32_t ring_pages(int32_t window)
{
    return PS_CEIL_DIV(window + CHUNK_ROWS - 2, PS_PAGE_TOKENS) + 1;
}

/* Prompt rows start the first page that is used again, and generated rows the second. */
text ps_session_sliding_shape(int32_t window)
{
    if (window == 0 || window > WIDEST_WINDOW)
        return (text){0};
    const int32_t edge = (ring_pages(window) + 1) * PS_PAGE_TOKENS;
    return (text){.n_prompt = edge - ROWS_BESIDE_EDGE, .size = edge + ROWS_BESIDE_EDGE};
}

static void run_text(session *run, int32_t slot, int32_t generated_rows)
{
    const text *source = &run->sliding_text;
    const sequence *at = &run->slots[slot];
    while (at->position < source->n_prompt)
        ps_session_step(run, slot, PS_MIN(CHUNK_ROWS, source->n_prompt - at->position), 1);
    while (at->position < source->size)
        ps_session_step(run, slot, generated_rows, generated_rows);
}

void ps_session_run_recycled(session *run)
{
    ps_session_begin(run, "with recycled window pages");
    run->check = RECORD;
    ps_session_start(run, 0, &run->sliding_text);
    run_text(run, 0, ROWS_BESIDE_EDGE);

    ps_session_begin(run, run->stage);
    run->check = EQUAL;
    ps_session_start(run, 1, &run->sliding_text);
    const int32_t *pages = run->slots[1].pages, n_ring_pages = ring_pages(run->window);
    for (int32_t i = n_ring_pages; i * PS_PAGE_TOKENS < run->sliding_text.size; i++)
        run->window_page[pages[i]] = run->window_page[pages[i - n_ring_pages]];
    run_text(run, 1, 2);
}
