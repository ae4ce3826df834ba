/* Top-k and top-p are thresholds on the logits, which bisection finds in 32 passes over a row. */
#include "ferrule.h"

#include "../common/work.h"

#include <ferrule/vec.h>
#include <math.h>

enum { LOGITS_PER_WORKER = 1 << 13, CHUNK = 16 * FR_LANES };

typedef struct row {
    int32_t *ranks; /* the logits, as integers in the same order */
    float *weights;
    int64_t padded;
} row;

typedef struct job {
    const ferrule_sample_tokens_args *a;
    float *scratch;
} job;

FR_INLINE fr_vf logits_at(const float *logits, int64_t first, int64_t count) {
    if (count - first >= FR_LANES) return fr_vload(logits + first);
    return fr_vkeep(first < count ? fr_vload_some(logits, first, FR_FLOAT32, count - first) : fr_vsplat(0),
                    fr_max(count - first, 0), -INFINITY);
}

/* Of the tokens from a rank up, in one chunk: their weight, or their number. */
FR_INLINE float chunk_sum(row r, int64_t first, int32_t least, bool counts) {
    fr_vf sums[4] = {{0}};
    FR_UNROLL
    for (int i = 0; i < CHUNK / FR_LANES; i++) {
        const fr_vf term = counts ? fr_vsplat(1) : fr_vload(r.weights + first + i * FR_LANES);
        sums[i % 4] += (fr_vf)((fr_vload_int(r.ranks + first + i * FR_LANES) >= least) & (fr_vi)term);
    }
    return fr_vsum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

FR_INLINE double sum_from(row r, int32_t least, bool counts) {
    double sum = 0;
    for (int64_t first = 0; first < r.padded; first += CHUNK) sum += chunk_sum(r, first, least, counts);
    return sum;
}

/* The highest rank, from `low` up, whose sum is above 0 and at least `needed`. */
FR_INLINE int32_t threshold(row r, int64_t low, double needed, bool counts) {
    for (int64_t high = INT32_MAX; low < high;) {
        const int64_t middle = low + (high - low + 1) / 2;
        const double sum = sum_from(r, (int32_t)middle, counts);
        if (sum > 0 && sum >= needed)
            low = middle;
        else
            high = middle - 1;
    }
    return (int32_t)low;
}

/* Rounding may leave `left` past the end, so the last token with any weight is the default. */
static int64_t draw(row r, int32_t least, double left) {
    int64_t chunk = 0, token = 0;
    double within = 0;
    for (int64_t first = 0; first < r.padded && left >= 0; first += CHUNK) {
        const float sum = chunk_sum(r, first, least, false);
        if (sum > 0) chunk = first, within = left;
        left -= sum;
    }
    for (int64_t i = chunk; i < chunk + CHUNK && within >= 0; i++)
        if (r.ranks[i] >= least && r.weights[i] > 0) token = i, within -= r.weights[i];
    return token;
}

/* NaN if there is one. */
static float largest_of(const float *logits, int64_t count) {
    fr_vf largest = fr_vsplat(-INFINITY);
    fr_vi nans = {0};
    for (int64_t i = 0; i < count; i += FR_LANES) {
        const fr_vf v = logits_at(logits, i, count);
        largest = fr_vmax(largest, v);
        nans |= v != v; /* NOLINT(misc-redundant-expression) */
    }
    return fr_vany(nans) ? NAN : fr_vlargest(largest);
}

static int64_t first_equal(const float *logits, int64_t count, float value) {
    int64_t i = 0;
    while (!fr_vany(logits_at(logits, i, count) == value)) i += FR_LANES;
    while (logits[i] != value) i++;
    return i;
}

static void sample_rows(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    const ferrule_sample_tokens_args *a = j->a;
    const int64_t padded = fr_round_up(a->V, CHUNK);
    const row r = {(int32_t *)(j->scratch + 2 * worker * padded), j->scratch + (2 * worker + 1) * padded,
                   padded};
    for (int64_t b = begin; b < end; b++) {
        const float *logits = fr_at(&a->logits, b * a->logits.strides[0]), largest = largest_of(logits, a->V);
        const float temperature = ((const float *)a->temperatures.data)[b],
                    top_p = ((const float *)a->top_ps.data)[b];
        const int64_t top_k = fr_index_at(&a->top_ks, b);
        int64_t *token = fr_at(&a->tokens, b);
        float *log_probability = fr_at(&a->log_probabilities, b);
        *token = 0, *log_probability = NAN;
        if (!isfinite(largest)) continue;
        const float divisor = temperature > 0 ? temperature : 1;
        for (int64_t i = 0; i < padded; i += FR_LANES) {
            const fr_vf v = logits_at(logits, i, a->V) + 0; /* -0 becomes 0 */
            fr_vstore_int(r.ranks + i, (fr_vi)v ^ ((fr_vi)v >> 31 & INT32_MAX));
            fr_vstore(r.weights + i, fr_vexp_negative((v - largest) / divisor));
        }
        int32_t least = INT32_MIN;
        if (temperature > 0 && top_k > 0 && top_k < a->V) least = threshold(r, least, (double)top_k, true);
        if (temperature > 0 && top_p < 1)
            least = threshold(r, least, top_p * sum_from(r, least, false), false);
        const double total = sum_from(r, least, false);
        *token = temperature > 0 ? draw(r, least, ((const float *)a->uniforms.data)[b] * total)
                                 : first_equal(logits, a->V, largest);
        *log_probability = (logits[*token] - largest) / divisor - (float)log(total);
    }
}

static fr_status check_range(fr_context *ctx, const char *name, const fr_tensor *t, float most) {
    for (int64_t b = 0; b < t->sizes[0]; b++) {
        const float value = ((const float *)t->data)[b];
        if (!(value >= 0 && value <= most))
            return fr_fail(ctx, "%s must be from 0 to %g, got %g at %lld", name, most, value, (long long)b);
    }
    return FR_OK;
}

fr_status sample_tokens_cpu(fr_context *ctx, const ferrule_sample_tokens_args *a) {
    FR_TRY(check_range(ctx, "temperatures", &a->temperatures, 1e30f));
    FR_TRY(check_range(ctx, "top_ps", &a->top_ps, 1));
    FR_TRY(check_range(ctx, "uniforms", &a->uniforms, 1));
    const int workers =
        (int)fr_min(workers_for(ctx, (double)a->B * (double)a->V, LOGITS_PER_WORKER), fr_max(a->B, 1));
    job j = {a, fr_scratch(ctx, 2 * workers * (int64_t)sizeof(float), fr_round_up(a->V, CHUNK))};
    if (!j.scratch) return FR_ERROR;
    fr_parallel_queue(ctx, a->B, workers, sample_rows, &j);
    return FR_OK;
}
