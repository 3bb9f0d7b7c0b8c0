/* A weight matrix, whatever file it is in. Back ends read it a few rows at a time and repack. */
#ifndef PS_FORMAT_WEIGHT_H
#define PS_FORMAT_WEIGHT_H

#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

/* PS_E4M3 is only ever the type of a format with 8 bits. */
typedef enum { PS_F32, PS_F16, PS_BF16, PS_E4M3 } ps_float_type;

/* Plain floats, or affine codes: weight = scale * code + bias, with a scale and a bias for each
 * group of a row. Codes are unsigned, scales may be negative, and groups divide the row.
 * In FP8, which has the type PS_E4M3, a code is such a float and never NaN, the scales are float32
 * and the biases are 0. */
typedef struct {
    int32_t bits;       /* 2, 3, 4, 5, 6 or 8; 0 for floats */
    int32_t group_size; /* 32, 64 or 128; 0 for floats */
    ps_float_type type; /* of the floats, or of the scales and biases */
} ps_weight_format;

/* The floats that a format's codes stand in for. */
static inline ps_weight_format ps_weight_float_format(ps_weight_format format)
{
    const ps_weight_format floats = {0, 0, format.type == PS_E4M3 ? PS_BF16 : format.type};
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
    return a.bits == b.bits && a.group_size == b.group_size && a.type == b.type;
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

/* The codes that share a scale in an FP8 checkpoint. */
typedef struct {
    int32_t rows, columns;
} ps_block_shape;

/* One module of a checkpoint, or a rectangle of one. */
typedef struct {
    int32_t rows;
    ps_weight_format format;
    const ps_tensor *values, *scales, *biases; /* all NULL for random weights */
    bool transposed;                           /* floats that are stored [columns, rows] */
    uint64_t seed;                             /* of random weights */
    /* Where it starts in its tensors, whose leading axes all count as rows. Not when transposed. */
    int32_t first_row, first_column;
    int32_t stored_columns; /* 0 when it has whole rows; else it has whole groups */
    bool turned;            /* its columns are whole stored rows, which are in `stored_format` */
    ps_weight_format stored_format;
    ps_block_shape block; /* 0 unless its tensors are block FP8, without biases */
} ps_weight_part;

/* Some rows of a part that is neither transposed nor turned, in the same format. Matrix i of a
 * stack of [rows, columns] starts at row i * rows. */
ps_weight_part ps_weight_part_rows(ps_weight_part part, int32_t first_row, int32_t n_rows);
/* Turns such a part of whole rows, [part.rows, columns], into [columns, part.rows]. Floats keep
 * their type. Codes become float32, since their groups no longer lie along a row. */
ps_weight_part ps_weight_part_turned(ps_weight_part part, int32_t columns);

enum { PS_WEIGHT_MAX_PARTS = 3 };

/* [rows, columns], a row for each output: the rows of its parts, one part after another. Where
 * the parts' formats differ, `format` holds the values of them all without loss. */
typedef struct {
    int32_t rows, columns;
    ps_weight_format format;
    int32_t n_parts;
    ps_weight_part parts[PS_WEIGHT_MAX_PARTS];
    bool gated; /* the first half of its rows are the gates of the second */
} ps_weight;

/* Rows in the weight's format, in the caller's memory. */
typedef struct {
    void *values;  /* [n_rows, row bytes]: floats, or codes as a stream of bits, lowest first */
    float *scales; /* [n_rows, columns / group_size]; unused for floats */
    float *biases;
} ps_weight_rows;

/* Bytes of `values` in one row. */
size_t ps_weight_row_bytes(const ps_weight *weight);
/* Bytes of the whole matrix in its format, scales and biases included. */
size_t ps_weight_bytes(const ps_weight *weight);

/* Random weights have a mean of 0 and a deviation near 1 / sqrt(columns), and each row depends
 * only on the seed and its index. A back end may make its own instead of reading them. */
static inline bool ps_weight_is_random(const ps_weight *weight)
{
    return !weight->parts[0].values;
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
