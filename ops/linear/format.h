/* All that differs among the formats of a packed weight, for the tier being compiled. */
#ifndef FERRULE_LINEAR_FORMAT_H
#define FERRULE_LINEAR_FORMAT_H

#include "../common/tuning.h"
#include "feedback.h"
#include "tiles.h"

#include <ferrule/kernel.h>

#define format_of_dtype FR_TIERED(format_of_dtype)
#define find_format FR_TIERED(find_format)
#define packed_depth FR_TIERED(packed_depth)
#define check_packed FR_TIERED(check_packed)
#define choose_kernels FR_TIERED(choose_kernels)
#define quantize_int8 FR_TIERED(quantize_int8)
#define quantize_int4 FR_TIERED(quantize_int4)
#define quantize_affine FR_TIERED(quantize_affine)

/* Writes a span for FR_LANES outputs, whose finite values lie across the lanes. `poison` is 0 or NaN for each
 * output. Nothing is fused, so every tier gives the same bytes. */
typedef void quantizer(const fr_vf *values, int64_t inputs, fr_vf poison, feedback *f, char *span);
quantizer quantize_int8, quantize_int4, quantize_affine;

typedef struct kernels {
    int64_t span_inputs, span_bytes, span_words, tile_rows;
    span_writer *write_spans;
    tile_function *multiply;

    /* From `expand_from` rows on, each chunk of a panel is first rewritten as `multiply_expanded` reads it.
     */
    expander *expand;
    tile_function *multiply_expanded;
    int64_t expand_from, expanded_bytes;
} kernels;

typedef struct weight_format {
    const char *name;
    fr_dtype dtype;
    bool rotated;
    int64_t header_bytes, bits, padding; /* the inputs are padded to a multiple of this */
    quantizer *quantize;                 /* NULL for those that quantize_weight does not make */
    term_reader *read_terms;
    void (*read)(const struct weight_format *f, const char *span, int64_t output, int64_t count, float *to);
    kernels kernels;
} weight_format;

const weight_format *format_of_dtype(fr_dtype dtype);

/* The named format, or with no name that of the dtype. NULL once it has failed the call. */
const weight_format *find_format(fr_context *ctx, const char *name, fr_dtype dtype);

int64_t packed_depth(const weight_format *f, int64_t inputs);

/* Fails unless the argument, if it is present, has the dtype and depth that this format gives `inputs`. */
fr_status check_packed(fr_context *ctx, const char *argument, const fr_tensor *packed, const weight_format *f,
                       int64_t inputs);

/* The format's own, or better ones for a processor with more features than its build needs. */
kernels choose_kernels(const weight_format *f, uint32_t features, const tuning *tuned, int64_t rows,
                       bool inputs_are_bfloat16);

#endif
