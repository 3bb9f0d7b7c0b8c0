/* From measurements to a cap. What is not measured, or is not a number, loses. */
#include "measure/tune.h"

bool ps_tune_cells_win(const ps_tune_vocabulary *vocabulary)
{
    for (int32_t batch = 0; batch < PS_TUNE_N_BATCHES; batch++)
        for (int32_t shape = 0; shape < PS_TUNE_N_SHAPES; shape++)
            if (!(vocabulary->cells[batch][PS_TUNE_JOINT][shape].decode.ratio >= 1))
                return false;
    return true;
}

static bool is_confirmed(const ps_route_times *end_to_end)
{
    return end_to_end->rejection_us > 0 && end_to_end->rejection_us <= end_to_end->select_us;
}

int32_t ps_tune_cap(const ps_tune_vocabulary vocabularies[PS_TUNING_N_VOCABULARIES])
{
    int32_t cap = 0;
    for (int32_t i = 0; i < PS_TUNING_N_VOCABULARIES; i++) {
        const int32_t size = ps_tuning_vocabularies[i];
        if (!ps_tune_cells_win(&vocabularies[i]) ||
            (size >= PS_TUNE_CONFIRM_FROM && !is_confirmed(&vocabularies[i].end_to_end)))
            break;
        cap = size;
    }
    return cap;
}
