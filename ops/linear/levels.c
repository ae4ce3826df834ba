/* Lays out weights that others rounded. No value changes. */
#include "ferrule.h"

#include "format.h"

#include <string.h>

typedef struct job {
    const void *arguments;
    const weight_format *f;
    const fr_tensor *out;
    int64_t outputs, inputs;
    /* Writes the span's header for an output, and gives its levels, a byte each. */
    void (*read)(const struct job *j, int64_t output, int64_t first, char *header, uint8_t *levels);
} job;

/* A group has as many words as a level has bits. */
FR_INLINE uint32_t word_of(const uint32_t *quads, int bits, int64_t index) {
    if (bits == 8) return quads[index];
    if (index < 4) return (quads[2 * index] & 0x0F0F0F0F) | (quads[2 * index + 1] & 0x0F0F0F0F) << 4;
    const int high = bits - 4, count = high == 1 ? 8 : 4;
    uint32_t word = 0;
    for (int q = 0; q < count; q++) word |= (quads[(index - 4) * count + q] >> 4 & 0x03030303) << q * high;
    return word;
}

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
            char *word = span + (j->f->bits == 8 ? 0 : j->f->header_bytes) + 4 * (output % PANEL);
            for (int64_t g = 0; g * GROUP < fr_min(k->span_inputs, j->inputs - first); g++)
                for (int64_t w = 0; w < j->f->bits; w++, word += QUAD_BYTES)
                    memcpy(word, &(uint32_t){word_of(quads + g * QUADS, (int)j->f->bits, w)}, 4);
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

static const uint8_t *block_of(const job *j, int64_t output, int64_t input) {
    const ferrule_pack_blocks_args *a = j->arguments;
    return fr_at(&a->blocks, (output * a->G + input / a->Width) * a->Bytes);
}

FR_INLINE void put(char *header, int64_t row, int64_t output, const uint8_t *bytes, int64_t size) {
    memcpy(header + size * (row * PANEL + output % PANEL), bytes, (size_t)size);
}

/* Q4_0, Q5_0, Q5_1 and MXFP4: a header, with 5 bits a word of the high ones, and then the low ones. */
static void read_groups(const job *j, int64_t output, int64_t first, char *header, uint8_t *levels) {
    const int64_t bytes = j->f->header_bytes / PANEL / ROTATED_GROUPS, high = j->f->bits == 5 ? 4 : 0;
    for (int64_t g = 0; g < fr_min(ROTATED_GROUPS, (j->inputs - first) / GROUP); g++, levels += GROUP) {
        const uint8_t *block = block_of(j, output, first + g * GROUP);
        if (bytes == 1) header[g / 4 * QUAD_BYTES + 4 * (output % PANEL) + g % 4] = (char)block[0];
        for (int64_t i = 0; i < bytes / 2; i++) put(header, g * bytes / 2 + i, output, block + 2 * i, 2);
        split_bytes(block + bytes + high, GROUP / 2, levels);
        for (int64_t k = 0; k < 8 * high; k++) levels[k] |= (block[bytes + k / 8] >> k % 8 & 1) << 4;
    }
}

/* Q4_K and Q5_K: 16 bytes of header, with 5 bits a bit of each of 32 bytes for each group, then the low ones.
 */
static void read_k(const job *j, int64_t output, int64_t first, char *header, uint8_t *levels) {
    const uint8_t *block = block_of(j, output, first), *high = block + 16;
    const int64_t count = j->f->bits == 5 ? GROUP : 0;
    for (int64_t i = 0; i < 2; i++) put(header, i, output, block + 2 * i, 2);
    for (int64_t i = 1; i < 4; i++) put(header, i, output, block + 4 * i, 4);
    for (int64_t i = 0; i < 4; i++) split_bytes(high + count + i * GROUP, GROUP, levels + 2 * i * GROUP);
    for (int g = 0; g < ROTATED_GROUPS; g++)
        for (int64_t k = 0; k < count; k++) levels[g * GROUP + k] |= (high[k] >> g & 1) << 4;
}

/* 128 bytes of low bits, 64 of high ones, 16 codes and a factor. */
static void read_q6_k(const job *j, int64_t output, int64_t first, char *header, uint8_t *levels) {
    const uint8_t *block = block_of(j, output, first);
    for (int64_t i = 0; i < 4; i++) put(header, i, output, block + 192 + 4 * i, 4);
    put(header + 4 * QUAD_BYTES, 0, output, block + 208, 2);
    for (int64_t i = 0; i < 2; i++) split_bytes(block + 64 * i, 64, levels + 128 * i);
    for (int g = 0; g < ROTATED_GROUPS; g++)
        for (int64_t k = 0; k < GROUP; k++)
            levels[g * GROUP + k] |= (block[128 + g / 4 * GROUP + k] >> g % 4 * 2 & 3) << 4;
}

static void read_q8_0(const job *j, int64_t output, int64_t first, char *span, uint8_t *levels) {
    const uint8_t *block = block_of(j, output, first);
    put(span + SCALES_OFFSET, 0, output, block, 2);
    for (int64_t k = 0; k < GROUP; k++) levels[k % QUADS * 4 + k / QUADS] = block[2 + k] ^ LEVEL_BIAS;
}

fr_status pack_blocks_cpu(fr_context *ctx, const ferrule_pack_blocks_args *a) {
    job j = {a, NULL, &a->out, a->N, a->G * a->Width, a->Width == GROUP ? read_groups : read_k};
    if (strcmp(a->format_text, "gguf_int6_k_v1") == 0) j.read = read_q6_k;
    if (strcmp(a->format_text, "gguf_int8_0_v1") == 0) j.read = read_q8_0;
    return pack(ctx, a->format_text, j);
}
