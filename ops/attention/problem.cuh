/* One attention problem on a GPU, and what its two kernels share.
 *
 * A "row" is a query position and one head of its KV head's group: row = position * group + head. A tile of
 * rows reads each key and value once. The context is split, so that there is work for every multiprocessor;
 * each split leaves its sums, largest score and total in `partials`, and a second launch merges them. */
#ifndef FERRULE_ATTENTION_PROBLEM_CUH
#define FERRULE_ATTENTION_PROBLEM_CUH

#include "../common/device.cuh"

enum { TILE_ROWS = 8, ATTENTION_WARPS = 4 };

/* [B, S or L, H, D] */
struct strided {
    void *data;
    int64_t batch, token, head;
};

struct operand {
    strided values, zero_points, scales; /* the last two for int8 */
    fr_dtype dtype;
};

struct problem {
    operand query, key, value;
    strided mask;
    void *out;
    fr_dtype mask_dtype, out_dtype;
    int64_t batch, width, capacity;
    divisor queries, kv_heads, group;
    float scale, softcap; /* softcap is 0 for none */
    bool causal, all_keys;
    int64_t start_pos, window, least_length;
    integers starts, lengths;
    fr_reporter bad_start, bad_length;

    divisor tiles, splits;
    float *partials; /* [B, S, Hq, splits, D + 2] */
};

struct range {
    int64_t begin, end;
};

/* For a batch row: the keys in use, and the position of its first query. If `known` is false, it has none. */
struct extent {
    range keys;
    int64_t position;
    bool known;
};

DEVICE int64_t offset_in(const strided &t, int64_t batch, int64_t token, int64_t head) {
    return batch * t.batch + token * t.token + head * t.head;
}

DEVICE extent extent_of(const problem &p, int64_t batch, bool reports) {
    const int64_t begin = p.starts.data ? integer_at(p.starts, batch) : 0;
    const int64_t length = p.lengths.data ? integer_at(p.lengths, batch) : 0;
    const bool good_start = begin >= 0 && begin <= p.capacity;
    if (!good_start || (p.lengths.data && (length < p.least_length || length > p.capacity - begin))) {
        if (reports)
            fr_report_element(good_start ? p.bad_length : p.bad_start, batch, good_start ? length : begin);
        return {{0, 0}, 0, false};
    }
    if (p.lengths.data) return {{begin, begin + length}, begin + length - p.queries.value, true};
    return {{begin, p.all_keys ? p.capacity : p.start_pos + p.queries.value}, p.start_pos, true};
}

/* The keys that one of the queries first..last attends. Empty ranges have begin == end. */
FR_HOST_DEVICE static inline range keys_of(const problem &p, const extent &e, int64_t first, int64_t last) {
    if (!p.causal) return {e.keys.begin, fr_max(e.keys.begin, e.keys.end)};
    const int64_t begin = e.position + first < p.window
                              ? e.keys.begin
                              : fr_max(e.keys.begin, e.position + first - p.window + 1);
    return {begin, fr_max(begin, fr_min(e.keys.end, e.position + last + 1))};
}

/* What one block does. The blocks that read the same keys are neighbours, so that L2 serves them all. */
struct item {
    int64_t batch, kv_head, first_row, split;
    int rows;
    extent span;
    range keys;
};

/* Splits are whole steps of `step` keys, but for the last. */
DEVICE item item_of(const problem &p, int step) {
    item it;
    it.batch = blockIdx.x;
    it.first_row = split_off(&it.batch, p.tiles) * TILE_ROWS;
    it.kv_head = split_off(&it.batch, p.kv_heads);
    it.split = split_off(&it.batch, p.splits);
    it.rows = (int)fr_min(TILE_ROWS, p.queries.value * p.group.value - it.first_row);
    it.span = extent_of(p, it.batch, threadIdx.x == 0 && it.first_row + it.kv_head + it.split == 0);
    const range all =
        keys_of(p, it.span, quotient(it.first_row, p.group), quotient(it.first_row + it.rows - 1, p.group));
    const int64_t steps = fr_ceil_div(all.end - all.begin, step);
    it.keys = {fr_min(all.end, all.begin + quotient(steps * it.split, p.splits) * step),
               fr_min(all.end, all.begin + quotient(steps * (it.split + 1), p.splits) * step)};
    return it;
}

/* One row of an item. Past the item's last, it attends nothing. */
struct query_row {
    int64_t position, head, number; /* its number in [B, S, Hq] */
    range keys;
    bool exists;
};

DEVICE query_row row_of(const problem &p, const item &it, int row) {
    query_row r;
    r.exists = row < it.rows;
    r.position = it.first_row + (r.exists ? row : 0);
    r.head = it.kv_head * p.group.value + split_off(&r.position, p.group);
    r.number = (it.batch * p.queries.value + r.position) * p.kv_heads.value * p.group.value + r.head;
    const range own = keys_of(p, it.span, r.position, r.position);
    r.keys = {own.begin, r.exists ? fr_min(own.end, it.keys.end) : 0};
    return r;
}

DEVICE float zero_point_at(const operand &o, int64_t batch, int64_t token, int64_t head) {
    return ((const int8_t *)o.zero_points.data)[offset_in(o.zero_points, batch, token, head)];
}

DEVICE float scale_at(const operand &o, int64_t batch, int64_t token, int64_t head) {
    return o.dtype == FR_INT8 ? ((const float *)o.scales.data)[offset_in(o.scales, batch, token, head)] : 1;
}

/* An int8 element comes less its zero point, but without its scale. */
DEVICE float element_at(const operand &o, int64_t batch, int64_t token, int64_t head, int64_t d) {
    const int64_t index = offset_in(o.values, batch, token, head) + d;
    if (o.dtype != FR_INT8) return load_one(o.values.data, index, o.dtype);
    return ((const int8_t *)o.values.data)[index] - zero_point_at(o, batch, token, head);
}

/* From a scaled product. A boolean mask hides even a score that is NaN; an additive one does not. */
DEVICE float score_of(const problem &p, int64_t batch, const query_row &r, int64_t key, float score) {
    if (key < r.keys.begin || key >= r.keys.end) return -INFINITY;
    if (p.softcap > 0) score = p.softcap * tanhf(score / p.softcap);
    if (!p.mask.data) return score;
    const int64_t index = offset_in(p.mask, batch, r.position, r.head) + key;
    if (p.mask_dtype == FR_BOOL) return ((const uint8_t *)p.mask.data)[index] ? score : -INFINITY;
    return score + load_one(p.mask.data, index, p.mask_dtype);
}

/* The weight of a score under a peak. While every score is -inf, so is the peak, and all weights are 0. */
DEVICE float weight_of(float score, float peak) { return __expf(score - (peak == -INFINITY ? 0 : peak)); }

DEVICE float *partial_of(const problem &p, int64_t row_number, int64_t split) {
    return p.partials + (row_number * p.splits.value + split) * (p.width + 2);
}

DEVICE void store_result(const problem &p, int64_t row_number, int64_t d, float sum, float total) {
    store_one(p.out, row_number * p.width + d, p.out_dtype, total == 0 ? 0 : sum / total);
}

/* decode.cu: for aligned heads of up to 256 elements. With one split it needs no partials. */
struct decode_kernel {
    void (*function)(problem);
    int step;      /* the keys that a block takes at once */
    int residents; /* the blocks that a multiprocessor holds */
};
decode_kernel decode_kernel_for(fr_dtype dtype, int64_t width);

#endif
