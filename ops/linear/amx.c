/* Up to 32 rows against two panels at a time on AMX. Registers 0 to 3 are the sums, 4 and 5 the upper and the
 * lower rows, and 6 and 7 sixteen words of each panel. */
#include "tiles.h"

#ifdef WITH_AMX
#include "amx.h"

enum { SUMS_BYTES = SUMS_PITCH * sizeof(float), BLOCK_BYTES = AMX_ROWS * QUAD_BYTES };

static void configure(int64_t rows) {
    const uint8_t upper = (uint8_t)fr_min(rows, AMX_ROWS), lower = (uint8_t)fr_max(rows - AMX_ROWS, 1);
    _Alignas(64) amx_config config = {.palette = 1,
                                      .rows = {upper, upper, lower, lower, upper, lower, AMX_ROWS, AMX_ROWS}};
    for (int i = 0; i < AMX_REGISTERS; i++) config.bytes[i] = AMX_BYTES;
    AMX_CONFIGURE(config);
}

/* A block whose panels are odd in number does its last one twice, into sums that nobody reads. */
FR_INLINE void multiply_words(bool pairs, const tile *t, int64_t panel, int64_t offset, const int32_t *words,
                              int64_t pitch) {
    AMX_LOAD(4, words, 4 * pitch);
    AMX_LOAD(6, t->weights[panel] + offset, QUAD_BYTES);
    AMX_LOAD(7, t->weights[fr_min(panel + 1, t->panels - 1)] + offset, QUAD_BYTES);
    if (pairs) {
        AMX_DOT_PAIRS(0, 4, 6);
        AMX_DOT_PAIRS(1, 4, 7);
    } else {
        AMX_DOT_BYTES(0, 4, 6);
        AMX_DOT_BYTES(1, 4, 7);
    }
    if (t->rows <= AMX_ROWS) return;
    AMX_LOAD(5, words + AMX_ROWS * pitch, 4 * pitch);
    if (pairs) {
        AMX_DOT_PAIRS(2, 5, 6);
        AMX_DOT_PAIRS(3, 5, 7);
    } else {
        AMX_DOT_BYTES(2, 5, 6);
        AMX_DOT_BYTES(3, 5, 7);
    }
}

static void zero_sums(void) {
    AMX_ZERO(0);
    AMX_ZERO(1);
    AMX_ZERO(2);
    AMX_ZERO(3);
}

static void load_sums(int64_t rows, const float *from) {
    AMX_LOAD(0, from, SUMS_BYTES);
    AMX_LOAD(1, from + PANEL, SUMS_BYTES);
    if (rows <= AMX_ROWS) return;
    AMX_LOAD(2, from + AMX_ROWS * SUMS_PITCH, SUMS_BYTES);
    AMX_LOAD(3, from + AMX_ROWS * SUMS_PITCH + PANEL, SUMS_BYTES);
}

static void store_sums(int64_t rows, float *to) {
    AMX_STORE(0, to, SUMS_BYTES);
    AMX_STORE(1, to + PANEL, SUMS_BYTES);
    if (rows <= AMX_ROWS) return;
    AMX_STORE(2, to + AMX_ROWS * SUMS_PITCH, SUMS_BYTES);
    AMX_STORE(3, to + AMX_ROWS * SUMS_PITCH + PANEL, SUMS_BYTES);
}

void multiply_pairs_amx(const tile *t) {
    configure(t->rows);
    for (int64_t panel = 0; panel < t->panels; panel += 2) {
        if (t->first)
            zero_sums();
        else
            load_sums(t->rows, t->sums + panel * PANEL);
        for (int64_t span = 0; span * 2 * STEPS < t->inputs; span++)
            multiply_words(true, t, panel, span * BLOCK_BYTES, t->words + span * t->rows * STEPS, STEPS);
        store_sums(t->rows, t->sums + panel * PANEL);
    }
    AMX_RELEASE();
}

void multiply_int8_amx(const tile *t) {
    _Alignas(64) float integers[AMX_TILE_ROWS * SUMS_PITCH];
    prefetch_share(t, t->weights);
    if (t->first) memset(t->sums, 0, (size_t)t->rows * SUMS_BYTES);
    configure(t->rows);
    for (int64_t span = 0; span * ROTATED_SPAN < t->inputs; span++) {
        const int32_t *words = t->words + span * t->rows * ROTATED_WORDS;
        const int64_t header = span * INT8_SPAN_BYTES,
                      inputs = fr_min(t->inputs - span * ROTATED_SPAN, ROTATED_SPAN);
        for (int64_t panel = 0; panel < t->panels; panel += 2) {
            zero_sums();
            for (int64_t block = 0; block * ROTATION < inputs; block++)
                multiply_words(false, t, panel, header + QUAD_BYTES + block * BLOCK_BYTES,
                               words + block * AMX_ROWS, ROTATED_WORDS);
            store_sums(t->rows, integers + panel * PANEL);
        }
        for (int64_t r = 0; r < t->rows; r++, words += ROTATED_WORDS)
            for (int v = 0; v < t->panels; v++)
                add_scaled(sum_at(t->sums, r, v),
                           fr_vload_int(sum_at(integers, r, v)) + words[ROTATED_BIAS_WORD],
                           words + ROTATED_SCALE_WORD, (fr_vf)load_words(t->weights, v, header));
    }
    AMX_RELEASE();
}
#endif
