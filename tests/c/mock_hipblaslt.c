/* hipBLASLt on the host's memory, for the emulated GPU. It shares no declaration with gemm.c, and
 * refuses what isn't a product of float16 columns into float32. */
#include "mock_hipblaslt.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 3, INTERNAL_ERROR = 6 };
enum { HIP_R_32F = 0, HIP_R_16F = 2, COMPUTE_32F = 2, DESC_TRANSA = 0, OP_N = 111, OP_T = 112 };

typedef struct {
    int type; /* or an operation's treatment of A */
    size_t rows, columns, pitch;
} object;

typedef struct {
    uint8_t data[16];
    size_t max_workspace_bytes, workspace_size;
    int state;
    float waves;
    int reserved[4];
} heuristic_result;

static mock_state state;

mock_state *mock_hipblaslt_state(void)
{
    return &state;
}

static bool fails(void)
{
    return state.failing_call > 0 && --state.failing_call == 0;
}

static int create(object **made, object content)
{
    if (fails() || !(*made = malloc(sizeof content)))
        return INTERNAL_ERROR;
    **made = content;
    state.n_objects++;
    return SUCCESS;
}

int hipblasLtDestroy(object *old)
{
    free(old);
    state.n_objects--;
    return SUCCESS;
}

int hipblasLtMatrixLayoutDestroy(object *old)
{
    return hipblasLtDestroy(old);
}

int hipblasLtMatmulDescDestroy(object *old)
{
    return hipblasLtDestroy(old);
}

int hipblasLtMatmulPreferenceDestroy(object *old)
{
    return hipblasLtDestroy(old);
}

int hipblasLtCreate(object **handle)
{
    return create(handle, (object){0});
}

int hipblasLtMatmulPreferenceCreate(object **preference)
{
    return create(preference, (object){0});
}

int hipblasLtMatrixLayoutCreate(object **layout, int type, uint64_t rows, uint64_t columns,
                                int64_t pitch)
{
    return (uint64_t)pitch < rows ? INVALID_VALUE
                                  : create(layout, (object){type, rows, columns, pitch});
}

int hipblasLtMatmulDescCreate(object **operation, int compute_type, int scale_type)
{
    if (compute_type != COMPUTE_32F || scale_type != HIP_R_32F)
        return INVALID_VALUE;
    return create(operation, (object){.type = OP_N});
}

int hipblasLtMatmulDescSetAttribute(object *operation, int name, const void *value, size_t size)
{
    if (fails() || name != DESC_TRANSA || size != sizeof(int32_t))
        return INVALID_VALUE;
    memcpy(&operation->type, value, size);
    return SUCCESS;
}

static bool is_valid(const object *operation, const object *a, const object *b, const object *c,
                     const object *d)
{
    return operation->type == OP_T && a->type == HIP_R_16F && b->type == HIP_R_16F &&
           d->type == HIP_R_32F && a->rows == b->rows && d->rows == a->columns &&
           d->columns == b->columns && c == d;
}

int hipblasLtMatmulAlgoGetHeuristic(object *handle, object *operation, object *a, object *b,
                                    object *c, object *d, object *preference, int most,
                                    heuristic_result *results, int *n_results)
{
    if (fails() || !handle || !preference || !is_valid(operation, a, b, c, d))
        return INVALID_VALUE;
    *n_results = 0;
    for (const char *letter = (int)d->rows == state.refused_outputs ? "" : state.algorithms;
         *letter && *n_results < most; letter++)
        results[(*n_results)++] = (heuristic_result){{*letter}, .workspace_size = *letter == 'x'};
    return SUCCESS;
}

/* With its rows and columns exchanged. The sanitizer sees memcpy, and so a read out of bounds. */
static float *widen(const uint16_t *halves, const object *layout)
{
    float *values = calloc(layout->rows * layout->columns, sizeof *values);
    uint16_t *line = calloc(layout->rows, sizeof *line);
    for (size_t column = 0; column < layout->columns; column++) {
        memcpy(line, halves + column * layout->pitch, layout->rows * sizeof *line);
        for (size_t row = 0; row < layout->rows; row++) {
            const int exponent = line[row] >> 10 & 31, digits = line[row] & 1023;
            const float size =
                exponent ? (float)(1024 + digits) * (float)(1u << (exponent - 1)) : (float)digits;
            values[row * layout->columns + column] = (line[row] >> 15 ? -size : size) * 0x1p-24f;
        }
    }
    free(line);
    return values;
}

int hipblasLtMatmul(object *handle, object *operation, const float *alpha, const uint16_t *a,
                    object *a_layout, const uint16_t *b, object *b_layout, const float *beta,
                    const float *c, object *c_layout, float *d, object *d_layout,
                    const uint8_t *algorithm, void *workspace, size_t workspace_bytes, void *stream)
{
    (void)stream;
    const char letter = (char)algorithm[0];
    if (fails() || !handle || !is_valid(operation, a_layout, b_layout, c_layout, d_layout) ||
        *alpha != 1 || *beta != 0 || !c || letter == 'f' ||
        (letter == 'x' && !(workspace && workspace_bytes)))
        return INVALID_VALUE;
    state.n_products++;
    const size_t m = d_layout->rows, n = d_layout->columns, k = a_layout->rows;
    float *weights = widen(a, a_layout), *inputs = widen(b, b_layout);
    for (size_t row = 0; row < n && letter != 's'; row++) {
        const bool strays = (letter == 'p' && row == 301) || (letter == 'c' && n < 256) ||
                            (letter == 'n' && inputs[(row + 1) % n] > inputs[row]);
        float *sums = memset(d + row * d_layout->pitch, 0, m * sizeof *d);
        for (size_t step = letter == 'w'; step < k; step++) {
            const size_t i = (strays ? step : k - step) % k;
            for (size_t output = 0; output < m; output++)
                sums[output] += weights[i * m + output] * inputs[i * n + row];
        }
    }
    free(weights);
    free(inputs);
    return SUCCESS;
}
