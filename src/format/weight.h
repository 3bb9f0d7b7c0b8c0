/* A weight matrix, whatever file it is in. Back ends read it a few rows at a time and repack. */
#ifndef PS_FORMAT_WEIGHT_H
#define PS_FORMAT_WEIGHT_H

#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

/* PS_E4M3 is only ever the type of a format with 8 bits. */
typedef enum { PS_F32, PS_F16, PS_BF16, PS_E4M3 } ps_float_type;

/* The whole number that a code stands for. */
typedef enum {
    PS_LEVELS_UNSIGNED, /* the code itself; only these have biases */
    PS_LEVELS_CENTRED,  /* code - 2^(bits - 1) */
    PS_LEVELS_IQ4,      /* 16 uneven steps from -127 to 113 */
    PS_LEVELS_E2M1,     /* twice the code's value as a 4-bit float */
} ps_levels;

/* Plain floats, or codes: weight = scale * level + bias, with a scale and a bias for each group of
 * a row. Scales may be negative, and groups divide the row.
 *
 * A nested format has one scale and bias for each PS_WEIGHT_NEST weights. A group's are those
 * times its own two factors, which float32 holds exactly.
 *
 * In FP8, which has the type PS_E4M3, a level is such a float and never NaN, the scales are float32
 * and the biases are 0. */
typedef struct {
    int32_t bits; /* 2, 3, 4, 5, 6 or 8; 0 for floats */
    int32_t
        group_size; /* 0 for floats. If nested 16 or 32; else if unsigned 32, 64 or 128; else 32 */
    ps_float_type type; /* of the floats, or of the scales and biases */
    ps_levels levels;
    bool nested;
} ps_weight_format;

enum { PS_WEIGHT_NEST = 256 };

typedef struct {
    int8_t of_scale, of_bias;
} ps_group_factors;

/* The level of each of 16 codes, or NULL where levels follow from the codes. */
const int8_t *ps_levels_table(ps_levels levels);
/* Not for FP8. */
int32_t ps_format_level(ps_weight_format format, int32_t code);

/* What `count` weights have: bytes of values, scales, and pairs of factors. */
size_t ps_format_value_bytes(ps_weight_format format, size_t count);

static inline size_t ps_format_scales(ps_weight_format format, size_t count)
{
    return !format.bits ? 0 : count / (format.nested ? PS_WEIGHT_NEST : format.group_size);
}

static inline size_t ps_format_factors(ps_weight_format format, size_t count)
{
    return format.nested ? count / format.group_size : 0;
}

/* Whether a row may be so long, or be cut there. */
static inline bool ps_format_divides(ps_weight_format format, int32_t columns)
{
    return !format.bits || columns % (format.nested ? PS_WEIGHT_NEST : format.group_size) == 0;
}

/* The floats that a format's codes stand in for. */
static inline ps_weight_format ps_weight_float_format(ps_weight_format format)
{
    const ps_weight_format floats = {0, 0, format.type == PS_E4M3 ? PS_BF16 : format.type,
                                     PS_LEVELS_UNSIGNED, false};
    return floats;
}

static inline bool ps_weight_bits_are_valid(int64_t bits)
{
    return bits >= 2 && bits <= 8 && bits != 7;
}

static inline bool ps_weight_group_is_valid(int64_t group_size)
{
    return group_size == 32 || group_size == 64 || group_size == 128;
}

/* Checks a user's choice of both. */
ps_status ps_weight_check_affine(int64_t bits, int64_t group_size, ps_error *error);

static inline bool ps_weight_formats_equal(ps_weight_format a, ps_weight_format b)
{
    return a.bits == b.bits && a.group_size == b.group_size && a.type == b.type &&
           a.levels == b.levels && a.nested == b.nested;
}

/* The smallest format that holds the values of both without loss. */
ps_weight_format ps_weight_common_format(ps_weight_format a, ps_weight_format b);

size_t ps_float_type_bytes(ps_float_type type);
/* Between float32 and `type`, rounding to nearest even. */
void ps_floats_widen(ps_float_type type, const void *stored, size_t count, float *floats);
void ps_floats_narrow(ps_float_type type, const float *floats, size_t count, void *stored);
/* Between a stream of bits and a byte for each code. `count` is a multiple of 8. */
void ps_codes_unpack(int32_t bits, const uint8_t *stream, size_t count, uint8_t *codes);
void ps_codes_pack(int32_t bits, const uint8_t *codes, size_t count, uint8_t *stream);

typedef struct ps_tensor ps_tensor;
typedef struct ps_block_type ps_block_type;

/* Takes a tensor's rows in another order, or only some. Row i is counted in three digits: the
 * lowest runs up to counts[0], the next up to counts[1]. It is the stored row `start` plus each
 * digit times its stride. Zeroed, it takes the rows as they are. */
typedef struct {
    int32_t start, counts[2], strides[3];
} ps_row_walk;

static inline int64_t ps_walk_row(const ps_row_walk *walk, int64_t row)
{
    if (!walk->counts[0])
        return row;
    const int64_t above = row / walk->counts[0];
    return walk->start + row % walk->counts[0] * walk->strides[0] +
           above % walk->counts[1] * walk->strides[1] + above / walk->counts[1] * walk->strides[2];
}

/* `n_taken` rows out of each `period`, from `start` on. */
static inline ps_row_walk ps_walk_runs(int32_t start, int32_t n_taken, int32_t period)
{
    const ps_row_walk walk = {start, {n_taken, 1}, {1, 0, period}};
    return walk;
}

/* The codes that share a scale in an FP8 checkpoint. */
typedef struct {
    int32_t rows, columns;
} ps_block_shape;

/* One module of a checkpoint, or a rectangle of one. */
typedef struct {
    int32_t rows;
    ps_weight_format format;
    /* All NULL for random weights. GGUF's blocks are all in `values`, and MXFP4 in safetensors has
     * exponents for `scales` and no `biases`. */
    const ps_tensor *values, *scales, *biases;
    /* Above 0, floats that are stored as matrices of [columns, so many rows]. */
    int32_t transposed_rows;
    uint64_t seed;    /* of random weights */
    ps_row_walk walk; /* over its tensors, whose leading axes all count as rows */
    /* Where it starts among the rows of the walk. */
    int32_t first_row, first_column;
    int32_t stored_columns; /* 0 when it has whole rows; else it has whole groups */
    bool turned;            /* its columns are whole stored rows, which are in `stored_format` */
    ps_weight_format stored_format;
    ps_block_shape block; /* 0 unless its tensors are block FP8, without biases */
} ps_weight_part;

/* Some rows of a part that isn't turned, in the same format. Matrix i of a
 * stack of [rows, columns] starts at row i * rows. */
ps_weight_part ps_weight_part_rows(ps_weight_part part, int32_t first_row, int32_t n_rows);
/* Turns such a part of whole rows, [part.rows, columns], into [columns, part.rows]. Floats keep
 * their type. Codes become float32, since their groups no longer lie along a row. */
ps_weight_part ps_weight_part_turned(ps_weight_part part, int32_t columns);

enum { PS_WEIGHT_MAX_PARTS = 6 };

/* [rows, columns], a row for each output: the rows of its parts, one part after another. Where
 * the parts' formats differ, `format` holds the values of them all without loss. */
typedef struct {
    int32_t rows, columns;
    ps_weight_format format;
    int32_t n_parts;
    ps_weight_part parts[PS_WEIGHT_MAX_PARTS];
    bool gated; /* the first half of its rows are the gates of the second */
    /* Above 0, its parts have longer rows, of `whole_columns`. Of each of their `n_sections` equal
     * sections it takes as many columns, from `first_column` on. */
    int32_t whole_columns, n_sections, first_column;
} ps_weight;

/* Its columns can be cut at the multiples of this. */
int32_t ps_weight_column_unit(const ps_weight *weight);

/* Rows in the weight's format, in the caller's memory. */
typedef struct {
    void *values;  /* [n_rows, row bytes]: floats, or codes as a stream of bits, lowest first */
    float *scales; /* [n_rows, ps_format_scales]; unused for floats */
    float *biases; /* likewise; 0 unless the levels are unsigned */
    ps_group_factors *factors; /* [n_rows, ps_format_factors] */
} ps_weight_rows;

/* The memory that `count` weights take in this form, and their places in it. */
size_t ps_rows_bytes(ps_weight_format format, size_t count);
ps_weight_rows ps_rows_place(ps_weight_format format, size_t count, void *memory);
/* What follows the first `count` weights. */
ps_weight_rows ps_rows_skip(ps_weight_format format, ps_weight_rows rows, size_t count);
void ps_rows_dequantise(ps_weight_format format, const ps_weight_rows *rows, size_t count,
                        float *floats);
/* `to` is the common format of `from` and some other, and has codes. */
void ps_rows_widen(ps_weight_format from, const ps_weight_rows *in, size_t count,
                   ps_weight_format to, const ps_weight_rows *out);

/* Bytes of `values` in one row. */
size_t ps_weight_row_bytes(const ps_weight *weight);
/* Bytes of the whole matrix in its format, with all that scales its codes. */
size_t ps_weight_bytes(const ps_weight *weight);

/* Random weights have a mean of 0 and a deviation near 1 / sqrt(columns), and each row depends
 * only on the seed and its index. A back end may make its own instead of reading them. */
static inline bool ps_weight_is_random(const ps_weight *weight)
{
    return !weight->parts[0].values;
}

/* A good size for one read. One of transposed or turned rows passes over all that is stored. */
static inline size_t ps_weight_read_bytes(const ps_weight *weight)
{
    return weight->parts[0].transposed_rows || weight->parts[0].turned ? 2 << 20 : 256 << 10;
}

/* Both read from the file without mapping it, from any number of threads at once. */
ps_status ps_weight_read(const ps_weight *weight, int32_t first_row, int32_t n_rows,
                         const ps_weight_rows *rows, ps_error *error);
/* `floats` is [n_rows, columns], dequantised. */
ps_status ps_weight_read_floats(const ps_weight *weight, int32_t first_row, int32_t n_rows,
                                float *floats, ps_error *error);

#ifdef __cplusplus
}
#endif

#endif
