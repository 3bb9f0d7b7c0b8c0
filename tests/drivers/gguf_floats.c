/* Writes every matrix of a GGUF file as float32, in order of name, the way back ends read them. */
#include <stdlib.h>

#include "format/block_types.h"
#include "format/gguf.h"

static ps_status write_matrix(const ps_tensor *tensor, ps_error *error)
{
    ps_weight_part part = {.rows = (int32_t)tensor->shape[0], .values = tensor};
    if (tensor->blocks)
        part.format = tensor->blocks->format;
    else
        ps_tensor_float_type(tensor, &part.format.type);
    const ps_weight weight = {part.rows, (int32_t)tensor->shape[1], part.format, 1,
                              .parts = {part}};
    const size_t count = (size_t)weight.rows * weight.columns;
    float *floats = calloc(count, sizeof *floats);
    const ps_status status = floats ? ps_weight_read_floats(&weight, 0, weight.rows, floats, error)
                                    : PS_FAIL_MEMORY(error);
    if (status == PS_OK)
        fwrite(floats, sizeof *floats, count, stdout);
    free(floats);
    return status;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("usage: gguf_floats FILE\n", stderr);
        return 2;
    }
    ps_gguf *gguf;
    ps_checkpoint *checkpoint = NULL;
    ps_error error;
    ps_status status = ps_gguf_open(argv[1], &gguf, &error);
    if (status == PS_OK)
        status = ps_gguf_open_tensors(gguf, &checkpoint, &error);
    for (size_t i = 0; status == PS_OK && i < checkpoint->n_tensors; i++)
        if (checkpoint->tensors[i].rank == 2)
            status = write_matrix(&checkpoint->tensors[i], &error);
    if (status != PS_OK)
        fprintf(stderr, "%s\n", error.message);
    ps_checkpoint_destroy(checkpoint);
    ps_gguf_destroy(gguf);
    return status != PS_OK;
}
