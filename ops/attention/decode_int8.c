/* Zero points and scales. The loops see only the integers, and these steps correct what they give. */
#include "decode.h"

#include <string.h>

/* (q - zq).(k - zk) = (q - zq).k - zk * sum(q - zq). A NULL query is the row of ones. */
void load_integer_query(const item *it, const int8_t *query, int zero, row_state *state, float *to,
                        int64_t step) {
    int64_t width = it->plan->p->width;
    int32_t sum = 0;
    for (int64_t d = 0; query && d < width; d++) sum += query[d] - zero;
    state->sum = sum;
    memset(it->line, 0, (size_t)it->plan->padded * 2);
#ifdef FR_BYTE_DOT
    for (int64_t d = 0; d < width; d++)
        ((uint8_t *)it->line)[d] = (uint8_t)(query ? query[d] + FR_BYTE_DOT_BIAS : 1);
    state->shift = zero + FR_BYTE_DOT_BIAS;
#else
    for (int64_t d = 0; query && d < width; d++)
        memcpy((char *)it->line + 2 * d, &(int16_t){(int16_t)(query[d] - zero)}, 2);
#endif
    for (int64_t i = 0; i < it->plan->padded / INT8_STEP; i++)
        fr_vstore(to + i * step, fr_vload(it->line + i * FR_LANES));
}

/* `gather` for heads that lie side by side, FR_LANES of them at once. A load runs on into the next key's
 * heads, where the block has them. */
FR_INLINE void gather_heads(const void *first, fr_dtype dtype, int64_t stride, int64_t heads, block b,
                            int64_t head_step, fr_vf *to) {
    for (int64_t step = 0; step < b.steps; step++) {
        for (int64_t head = 0; head < heads; head += FR_LANES) {
            fr_vf square[FR_LANES];
            FR_UNROLL
            for (int lane = 0; lane < FR_LANES; lane++) {
                int64_t key = lane * b.lane_keys + step * b.step_keys,
                        left = (b.count - 1 - key) * stride + heads - head;
                square[lane] = lane < FR_LANES - 1 && heads >= FR_LANES
                                   ? fr_vload_as(first, key * stride + head, dtype)
                                   : fr_vload_some(first, key * stride + head, dtype, left);
            }
            fr_vtranspose(square);
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++)
                if (head + i < heads) to[(head + i) * head_step + step] = square[i];
        }
    }
}

/* The block's numbers for one head, end to end. */
FR_INLINE void join_pages(const item *it, const fr_tensor *t, fr_dtype dtype, block b, int64_t head) {
    const int64_t size = fr_vwidth(dtype);
    for (int64_t done = 0, run; done < b.count; done += run) {
        const place at = place_of(it->plan->p, it->batch, b.first + done);
        const char *from = row_at(t, at, head);
        char *to = (char *)it->line + done * size;
        run = fr_min(at.run, b.count - done);
        if (t->strides[1] == 1)
            memcpy(to, from, (size_t)(run * size));
        else
            for (int64_t i = 0; i < run; i++)
                memcpy(to + i * size, from + i * t->strides[1] * size, (size_t)size);
    }
}

FR_INLINE void gather_parameter(const item *it, const fr_tensor *t, fr_dtype dtype, block b, fr_vf *to) {
    const int64_t steps = it->plan->steps;
    if (it->plan->p->block_tables)
        for (int64_t h = 0; h < it->heads; h++) {
            join_pages(it, t, dtype, b, it->first_head + h);
            gather(it->line, dtype, 1, b, to + h * steps);
        }
    else if (it->heads > 2 && t->strides[2] == 1 && t->strides[1] == t->sizes[2] && b.count >= FR_LANES)
        gather_heads(element_at(t, it->batch, b.first, it->first_head), dtype, t->strides[1], it->heads, b,
                     steps, to);
    else
        for (int64_t h = 0; h < it->heads; h++)
            gather(element_at(t, it->batch, b.first, it->first_head + h), dtype, t->strides[1], b,
                   to + h * steps);
}

void gather_parameters(const item *it, const operand *o, block b) {
    gather_parameter(it, o->scales, FR_FLOAT32, b, it->key_scales);
    gather_parameter(it, o->zero_points, FR_INT8, b, it->key_zeros);
}

void dequantize_scores(const item *it, block b, int64_t h) {
    const plan *pl = it->plan;
    fr_vf *scores = it->scores + h * pl->scored_rows * pl->steps;
    const fr_vf *scales = it->key_scales + h * pl->steps, *zeros = it->key_zeros + h * pl->steps;
    for (int64_t row = 0; row < pl->rows; row++) {
        row_state state = it->states[h * pl->scored_rows + row];
        for (int64_t step = 0; step < b.steps; step++) {
            fr_vi dot = (fr_vi)scores[row * pl->steps + step] - fr_vround(zeros[step]) * state.sum;
            if (KEY_SUM_ROWS) dot -= (fr_vi)scores[pl->rows * pl->steps + step] * state.shift;
            scores[row * pl->steps + step] = fr_vfrom_int(dot) * (scales[step] * state.factor);
        }
    }
}

/* A weight takes its value's scale, and the zero points are taken off at the end. */
void scale_weights(const item *it, block b, int64_t h) {
    const plan *pl = it->plan;
    const fr_vf *scales = it->key_scales + h * pl->steps, *zeros = it->key_zeros + h * pl->steps;
    for (int64_t row = h * pl->scored_rows; row < h * pl->scored_rows + pl->rows; row++) {
        fr_vf *weights = it->scores + row * pl->steps, offset = {0};
        for (int64_t step = 0; step < b.steps; step++) {
            weights[step] *= scales[step];
            offset = fr_vfma(weights[step], zeros[step], offset);
        }
        it->states[row].offset += fr_vsum(offset);
    }
}
