/* Lays out weights that others rounded to 4 bits. No value changes. */
#include "ferrule.h"

#include "format.h"

#include <string.h>

enum { Q4_0_BYTES = 18, Q4_K_BYTES = 144, Q4_K_LEVELS = 16 };

typedef struct job {
    const void *arguments;
    const weight_format *f;
    const fr_tensor *out;
    int64_t outputs, inputs;
    /* Writes the span's header for an output, and gives its levels, a byte each. */
    void (*read)(const struct job *j, int64_t output, int64_t first, char *header, uint8_t *levels);
} job;

static void pack_panels(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const job *j = data;
    const kernels *k = &j->f->kernels;
    memset(panel_of(j->out, begin), 0, (size_t)((end - begin) * j->out->sizes[1] * PANEL));
    for (int64_t output = begin * PANEL; output < fr_min(end * PANEL, j->outputs); output++) {
        for (int64_t first = 0; first < j->inputs; first += k->span_inputs) {
            char *span = panel_of(j->out, output / PANEL) + first / k->span_inputs * k->span_bytes;
            uint32_t quads[ROTATED_SPAN / 4] = {0};
            j->read(j, output, first, span, (uint8_t *)quads);
            for (int64_t q = 0; 8 * q < fr_min(k->span_inputs, j->inputs - first); q++)
                memcpy(span + j->f->header_bytes + q * QUAD_BYTES + 4 * (output % PANEL),
                       &(uint32_t){quads[2 * q] | quads[2 * q + 1] << 4}, 4);
        }
    }
}

static fr_status pack(fr_context *ctx, const char *format, job j) {
    j.f = find_format(ctx, format, FR_UINT8);
    if (!j.f) return FR_ERROR;
    FR_TRY(check_packed(ctx, "the result", j.out, j.f, j.inputs));
    if (j.inputs > 0) fr_parallel_for(ctx, j.out->sizes[0], 4096 / j.inputs, pack_panels, &j);
    return FR_OK;
}

static void read_levels(const job *j, int64_t output, int64_t first, char *header, uint8_t *levels) {
    const ferrule_pack_levels_args *a = j->arguments;
    const int64_t span = j->f->kernels.span_inputs, group = output * a->scales.sizes[1] + first / span;
    memcpy(header + 4 * (output % PANEL), fr_at(&a->scales, group), sizeof(float));
    memcpy(header + QUAD_BYTES + 4 * (output % PANEL), fr_at(&a->minimums, group), sizeof(float));
    memcpy(levels, fr_at(&a->levels, output * a->K + first), (size_t)fr_min(span, a->K - first));
}

fr_status pack_levels_cpu(fr_context *ctx, const ferrule_pack_levels_args *a) {
    return pack(ctx, a->format_text, (job){a, NULL, &a->out, a->N, a->K, read_levels});
}

/* GGUF has the first `count` levels in the bytes' low halves, and the next in their high ones. */
FR_INLINE void split_bytes(const uint8_t *restrict bytes, int count, uint8_t *restrict levels) {
    for (int i = 0; i < count; i++) levels[i] = bytes[i] & 15, levels[count + i] = bytes[i] >> 4;
}

static void read_q4_0(const job *j, int64_t output, int64_t first, char *header, uint8_t *levels) {
    const ferrule_pack_blocks_args *a = j->arguments;
    const uint8_t *block = fr_at(&a->blocks, (output * a->G + first / GROUP) * Q4_0_BYTES);
    for (int64_t g = 0; g < fr_min(ROTATED_GROUPS, a->G - first / GROUP); g++, block += Q4_0_BYTES) {
        memcpy(header + 2 * (g * PANEL + output % PANEL), block, 2);
        split_bytes(block + 2, GROUP / 2, levels + g * GROUP);
    }
}

static void read_q4_k(const job *j, int64_t output, int64_t first, char *header, uint8_t *levels) {
    const ferrule_pack_blocks_args *a = j->arguments;
    const uint8_t *block = fr_at(&a->blocks, (output * a->G + first / ROTATED_SPAN) * Q4_K_BYTES);
    for (int64_t i = 0; i < 2; i++) memcpy(header + 2 * (i * PANEL + output % PANEL), block + 2 * i, 2);
    for (int64_t i = 1; i < 4; i++) memcpy(header + i * QUAD_BYTES + 4 * (output % PANEL), block + 4 * i, 4);
    for (int64_t i = 0; i < 4; i++)
        split_bytes(block + Q4_K_LEVELS + i * GROUP, GROUP, levels + 2 * i * GROUP);
}

fr_status pack_blocks_cpu(fr_context *ctx, const ferrule_pack_blocks_args *a) {
    const bool is_q4_0 = a->blocks.sizes[2] == Q4_0_BYTES;
    return pack(ctx, a->format_text,
                (job){a, NULL, &a->out, a->N, a->G * (is_q4_0 ? GROUP : ROTATED_SPAN),
                      is_q4_0 ? read_q4_0 : read_q4_k});
}
