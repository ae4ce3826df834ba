#include "format.h"

#include <stdio.h>
#include <string.h>

static float float_at(const char *bytes) {
    float value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static int32_t word_at(const char *bytes) {
    int32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static int level_at(const weight_format *f, const char *span, int64_t output, int64_t input) {
    const uint8_t *levels = (const uint8_t *)span + f->header_bytes + 4 * output + input % 4;
    return f->bits == 8 ? levels[input / 4 * QUAD_BYTES] : levels[input / 8 * QUAD_BYTES] >> (input & 4) & 15;
}

static void read_float(const weight_format *f, const char *span, int64_t output, int64_t count, float *to) {
    for (int64_t k = 0; k < count; k++) to[k] = fr_load_float(span, k * PANEL + output, f->dtype);
}

static void read_int8(const weight_format *f, const char *span, int64_t output, int64_t count, float *to) {
    const float scale =
        fr_load_float(span + SCALES_OFFSET, output, f->dtype == FR_INT8 ? FR_BFLOAT16 : FR_FLOAT16);
    for (int64_t k = 0; k < count; k++) {
        const int level = ((const uint8_t *)span)[k % QUADS * QUAD_BYTES + 4 * output + k / QUADS];
        to[k] = (float)(level - LEVEL_BIAS) * scale;
    }
}

static void read_rotated_int8(const weight_format *f, const char *span, int64_t output, int64_t count,
                              float *to) {
    for (int64_t k = 0; k < count; k++)
        to[k] = (float)(level_at(f, span, output, k) - LEVEL_BIAS) * float_at(span + 4 * output);
}

static void read_rotated_int4(const weight_format *f, const char *span, int64_t output, int64_t count,
                              float *to) {
    const int32_t scale = word_at(span + QUAD_BYTES + 4 * output) & INT4_SCALE_MASK;
    for (int64_t g = 0; g < count / GROUP; g++) {
        const int32_t codes = word_at(span + multiplier_offset(g) + 4 * output),
                      multiplier = (codes >> multiplier_shift(g) & 31) - MULTIPLIER_BIAS;
        for (int64_t k = g * GROUP; k < (g + 1) * GROUP; k++)
            to[k] = (float)((level_at(f, span, output, k) - NIBBLE_BIAS) * multiplier) *
                    float_at((const char *)&scale);
    }
}

static void read_affine(const weight_format *f, const char *span, int64_t output, int64_t count, float *to) {
    char decoded[TERMS_BYTES];
    if (f->read_terms) f->read_terms(span, decoded);
    for (int64_t k = 0; k < count; k++) {
        const char *terms = (f->read_terms ? decoded + k / GROUP * 2 * QUAD_BYTES : span) + 4 * output;
        to[k] = float_at(terms) * (float)level_at(f, span, output, k) + float_at(terms + QUAD_BYTES);
    }
}

static int wide_level_at(const weight_format *f, const char *span, int64_t output, int64_t input) {
    const uint8_t *group = (const uint8_t *)span + f->header_bytes + input / GROUP * f->bits * QUAD_BYTES +
                           4 * output + input % 4;
    const int64_t quad = input % GROUP / 4, place = quad * (f->bits - 4);
    const int low = group[quad / 2 * QUAD_BYTES] >> quad % 2 * 4 & 15;
    if (f->bits == 4) return (const int[]){FP4_LEVELS}[low];
    return (low | group[(4 + place / 8) * QUAD_BYTES] >> place % 8 << 4) & ((1 << f->bits) - 1);
}

static void read_wide(const weight_format *f, const char *span, int64_t output, int64_t count, float *to) {
    char decoded[TERMS_BYTES];
    f->read_terms(span, decoded);
    for (int64_t k = 0; k < count; k++) {
        const float level = (float)wide_level_at(f, span, output, k);
        const char *terms = decoded + k / GROUP * 2 * QUAD_BYTES + 4 * output;
        to[k] = f->bits == 6 ? float_at(terms + 2 * k / GROUP % 2 * QUAD_BYTES) * (level - SIX_BIAS)
                             : float_at(terms) * level + float_at(terms + QUAD_BYTES);
    }
}

#define FLOATS(text, kind, width)                                                                            \
    {                                                                                                        \
        .name = (text), .dtype = (kind), .bits = 8 * (width), .padding = 1, .read = read_float, .kernels = { \
            .span_inputs = STEPS,                                                                            \
            .span_bytes = STEPS * PANEL * (width),                                                           \
            .span_words = STEPS,                                                                             \
            .tile_rows = TILE_ROWS,                                                                          \
            .write_spans = write_floats,                                                                     \
            .multiply = multiply_layout_1                                                                    \
        }                                                                                                    \
    }
#define AFFINE(text, groups, header_words, ...)                                                              \
    {                                                                                                        \
        .name = (text), .dtype = FR_UINT8, .header_bytes = (header_words)*QUAD_BYTES, .bits = 4,             \
        .padding = GROUP, .read = read_affine, __VA_ARGS__, .kernels = {                                     \
            .span_inputs = (groups)*GROUP,                                                                   \
            .span_bytes = (header_words)*QUAD_BYTES + (groups)*NIBBLE_GROUP_BYTES,                           \
            .span_words = (groups)*AFFINE_WORDS,                                                             \
            .tile_rows = TILE_ROWS,                                                                          \
            .write_spans = write_byte_groups,                                                                \
            .multiply = multiply_affine                                                                      \
        }                                                                                                    \
    }
#define INT8_GROUPS(text, kind)                                                                              \
    {                                                                                                        \
        .name = (text), .dtype = (kind), .header_bytes = 2 * PANEL, .bits = 8, .padding = GROUP,             \
        .read = read_int8, .kernels = {                                                                      \
            .span_inputs = GROUP,                                                                            \
            .span_bytes = GROUP_BYTES,                                                                       \
            .span_words = INTEGER_WORDS,                                                                     \
            .tile_rows = TILE_ROWS,                                                                          \
            .write_spans = write_int16_groups,                                                               \
            .multiply = multiply_layout_1                                                                    \
        }                                                                                                    \
    }
#define WIDE(text, level_bits, header_words, terms, function)                                                \
    {                                                                                                        \
        .name = (text), .dtype = FR_UINT8, .header_bytes = (header_words)*QUAD_BYTES, .bits = (level_bits),  \
        .padding = GROUP, .read = read_wide, .read_terms = (terms), .kernels = {                             \
            .span_inputs = ROTATED_SPAN,                                                                     \
            .span_bytes = ((header_words) + ROTATED_GROUPS * (level_bits)) * QUAD_BYTES,                     \
            .span_words = ROTATED_GROUPS * ((level_bits) == 6 ? HALVES_WORDS : AFFINE_WORDS),                \
            .tile_rows = TILE_ROWS,                                                                          \
            .write_spans = (level_bits) == 6 ? write_byte_halves : write_byte_groups,                        \
            .multiply = (function)                                                                           \
        }                                                                                                    \
    }
#define ROTATED_INPUTS                                                                                       \
    .span_inputs = ROTATED_SPAN, .span_words = ROTATED_WORDS, .tile_rows = TILE_ROWS,                        \
    .write_spans = write_rotated

static const weight_format formats[] = {
    FLOATS("float32", FR_FLOAT32, 4),
    FLOATS("bfloat16", FR_BFLOAT16, 2),
    FLOATS("float16", FR_FLOAT16, 2),
    INT8_GROUPS("int8", FR_INT8),
    {.name = "rotated_int8_v1",
     .dtype = FR_UINT8,
     .rotated = true,
     .header_bytes = QUAD_BYTES,
     .bits = 8,
     .padding = ROTATION,
     .quantize = quantize_int8,
     .read = read_rotated_int8,
     .kernels = {ROTATED_INPUTS, .span_bytes = INT8_SPAN_BYTES, .multiply = multiply_int8}},
    {.name = "rotated_int4_v1",
     .dtype = FR_UINT8,
     .rotated = true,
     .header_bytes = 2 * QUAD_BYTES,
     .bits = 4,
     .padding = ROTATION,
     .quantize = quantize_int4,
     .read = read_rotated_int4,
     .kernels = {ROTATED_INPUTS, .span_bytes = INT4_SPAN_BYTES, .multiply = multiply_int4,
#ifdef FR_BYTE_DOT
                 .expand_from = 5 * TILE_ROWS, .expand = expand_to_int8, .multiply_expanded = multiply_int8,
                 .expanded_bytes = INT8_SPAN_BYTES
#else
                 .expand_from = 3 * TILE_ROWS, .expand = expand_to_bytes,
                 .multiply_expanded = multiply_int4_bytes, .expanded_bytes = INT4_BYTES_SPAN_BYTES
#endif
     }},
    AFFINE("affine_int4_g32_v1", 1, 2, .quantize = quantize_affine),
    AFFINE("affine_int4_g128_v1", 4, 2, .quantize = quantize_affine),
    AFFINE("gguf_int4_0_v1", ROTATED_GROUPS, CODED_HEADER_WORDS, .read_terms = read_q4_0_terms),
    AFFINE("gguf_int4_k_v1", ROTATED_GROUPS, CODED_HEADER_WORDS, .read_terms = read_q4_k_terms),
    INT8_GROUPS("gguf_int8_0_v1", FR_UINT8),
    WIDE("gguf_int5_0_v1", 5, 4, read_q5_0_terms, multiply_int5),
    WIDE("gguf_int5_1_v1", 5, 8, read_q5_1_terms, multiply_int5),
    WIDE("gguf_int5_k_v1", 5, 4, read_q4_k_terms, multiply_int5),
    WIDE("gguf_int6_k_v1", 6, 5, read_q6_k_terms, multiply_int6),
    WIDE("gguf_mxfp4_v1", 4, 2, read_mxfp4_terms, multiply_fp4),
};
enum { FORMATS = sizeof formats / sizeof *formats };

const weight_format *format_of_dtype(fr_dtype dtype) {
    for (const weight_format *f = formats; f->dtype != FR_UINT8; f++)
        if (f->dtype == dtype) return f;
    return NULL;
}

const weight_format *find_format(fr_context *ctx, const char *name, fr_dtype dtype) {
    if (!name) return format_of_dtype(dtype);
    for (const weight_format *f = formats; f < formats + FORMATS; f++)
        if (strcmp(f->name, name) == 0) return f;
    char names[32 * FORMATS];
    for (int i = 0, used = 0; i < FORMATS; i++)
        used += snprintf(names + used, sizeof names - (size_t)used, "%s, ", formats[i].name);
    fr_fail(ctx, "format must be one of %sgot \"%.60s\"; a later release may know it", names, name);
    return NULL;
}

int64_t packed_depth(const weight_format *f, int64_t inputs) {
    const int64_t padded = fr_round_up(inputs, f->padding), spare = f->dtype == FR_INT8 ? padded - inputs : 0;
    const int64_t bytes = fr_ceil_div(inputs, f->kernels.span_inputs) * (f->header_bytes / PANEL) +
                          padded * f->bits / 8 + spare;
    return bytes / fr_max(fr_dtype_size(f->dtype), 1);
}

fr_status check_packed(fr_context *ctx, const char *argument, const fr_tensor *packed, const weight_format *f,
                       int64_t inputs) {
    if (!fr_present(packed)) return FR_OK;
    const int64_t depth = packed_depth(f, inputs), got = packed->sizes[packed->rank - 2];
    if (packed->dtype == f->dtype && got == depth) return FR_OK;
    return fr_fail(ctx,
                   "%s must be %s with a depth of %lld, as %s packs %lld inputs, got %s with a depth of %lld",
                   argument, fr_dtype_name(f->dtype), (long long)depth, f->name, (long long)inputs,
                   fr_dtype_name(packed->dtype), (long long)got);
}

/* Kernels for the features that have no build of their own. Integer sums are exact, so those may depend on
 * the number of rows. */

static inline __attribute__((unused)) void use_for_int8(const weight_format *f, tile_function *multiply,
                                                        int64_t from_rows, kernels *k) {
    if (f->bits == 8) {
        k->multiply = multiply;
        return;
    }
    k->expand = expand_to_int8;
    k->multiply_expanded = multiply;
    k->expanded_bytes = INT8_SPAN_BYTES;
    k->expand_from = from_rows;
}

kernels choose_kernels(const weight_format *f, uint32_t features, const tuning *tuned, int64_t rows,
                       bool inputs_are_bfloat16) {
    kernels k = f->kernels;
    (void)features, (void)tuned, (void)rows, (void)inputs_are_bfloat16;
#ifdef WITH_AVX_VNNI
    if (features & FR_HAS_AVX_VNNI) {
        if (k.multiply == multiply_affine) k.multiply = multiply_affine_avx_vnni;
        if (k.multiply == multiply_int4) k.multiply = multiply_int4_avx_vnni;
        if (f->rotated) use_for_int8(f, multiply_int8_avx_vnni, k.expand_from, &k);
    }
#endif
#ifdef WITH_I8MM
    if ((features & FR_HAS_I8MM) && f->rotated && rows > 1)
        use_for_int8(f, multiply_int8_i8mm, TILE_ROWS, &k);
#endif
#ifdef WITH_AMX
    const bool amx = features & FR_HAS_AMX;
    if (amx && f->rotated && rows > TILE_ROWS) {
        use_for_int8(f, multiply_int8_amx, 0, &k);
        k.tile_rows = AMX_TILE_ROWS;
    }
    const bool pairs = (features & FR_HAS_AVX512_BF16) && tuned->uses_pairs;
    if ((amx || pairs) && f->dtype == FR_BFLOAT16 && inputs_are_bfloat16)
        k = (kernels){.span_inputs = 2 * STEPS,
                      .span_bytes = STEPS * QUAD_BYTES,
                      .span_words = STEPS,
                      .tile_rows = amx ? AMX_TILE_ROWS : TILE_ROWS,
                      .write_spans = write_bfloat16_pairs,
                      .multiply = multiply_pairs,
                      .expand = amx ? expand_to_pairs : NULL,
                      .multiply_expanded = multiply_pairs_amx,
                      .expanded_bytes = STEPS * QUAD_BYTES};
#endif
    return k;
}
