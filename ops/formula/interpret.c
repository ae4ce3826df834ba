#include "formula.h"

#include <ferrule/vec.h>
#include <math.h>

FR_INLINE fr_vf truth(fr_vi mask) { return (fr_vf)(mask & (fr_vi)fr_vsplat(1)); }
FR_INLINE fr_vf maximum(fr_vf x, fr_vf y) { return fr_vselect(fr_visnan(x), x, fr_vmax(x, y)); }
FR_INLINE fr_vf minimum(fr_vf x, fr_vf y) { return fr_vselect(fr_visnan(x), x, fr_vmin(x, y)); }

FR_INLINE fr_vf gelu(fr_vf x) {
    const fr_vf tail = fr_vnormal_tail(fr_vabs(x));
    return x * fr_vblend(x > 0, 1 - tail, tail);
}

/* x * sigmoid(y) */
FR_INLINE fr_vf gate(fr_vf x, fr_vf y) { return x / (1 + fr_vexp(-y)); }

FR_INLINE fr_vf rounded(fr_vf x, fr_dtype dtype) {
    uint16_t narrow[FR_LANES];
    fr_vstore_as(narrow, 0, dtype, x);
    return fr_vload_as(narrow, 0, dtype);
}

/* One instruction's rows. */
typedef struct step {
    lines a, b, c;
    float *out;
    int64_t pitch, count, width;
} step;

FR_INLINE fr_vf load(lines from, int64_t row, int64_t d) {
    return fr_vload(from.data + row * from.pitch + (d & ((int64_t)from.uniform - 1)));
}

#define MAP(result)                                                                                          \
    for (int64_t row = 0; row < s.count; row++)                                                              \
        for (int64_t d = 0; d < s.width; d += FR_LANES) {                                                    \
            const fr_vf x = load(s.a, row, d), y = load(s.b, row, d), z = load(s.c, row, d);                 \
            (void)y, (void)z;                                                                                \
            fr_vstore(s.out + row * s.pitch + d, result);                                                    \
        }                                                                                                    \
    break

static void map(operation op, const step *given) {
    const step s = *given;
    const fr_vf alternating = fr_vfrom_int((fr_viota() & 1) * 2 - 1);
    switch (op) {
    case OP_ADD: MAP(x + y);
    case OP_SUB: MAP(x - y);
    case OP_MUL: MAP(x * y);
    case OP_DIV: MAP(x / y);
    case OP_NEG: MAP(-x);
    case OP_ABS: MAP(fr_vabs(x));
    case OP_MAXIMUM: MAP(maximum(x, y));
    case OP_MINIMUM: MAP(minimum(x, y));
    case OP_GT: MAP(truth(x > y));
    case OP_GE: MAP(truth(x >= y));
    case OP_EQ: MAP(truth(x == y));
    case OP_WHERE: MAP(fr_vselect(x != 0, y, z));
    case OP_SQRT: MAP(fr_vsqrt(x));
    case OP_RSQRT: MAP(fr_vrsqrt(x));
    case OP_EXP: MAP(fr_vexp(x));
    case OP_TANH: MAP(fr_vtanh(x));
    case OP_SIGMOID: MAP(fr_vsigmoid(x));
    case OP_ERF: MAP(fr_verf(x));
    case OP_RELU: MAP(fr_vmax(fr_vsplat(0), x));
    case OP_SILU: MAP(gate(x, x));
    case OP_GELU: MAP(gelu(x));
    case OP_GELU_TANH: MAP(gate(x, x * fr_vfma(x * x, fr_vsplat(0.0713548163f), fr_vsplat(1.59576912f))));
    case OP_BFLOAT16: MAP(rounded(x, FR_BFLOAT16));
    case OP_FLOAT16: MAP(rounded(x, FR_FLOAT16));
    case OP_LOG: MAP(fr_vlog(x));
    case OP_LOG1P: MAP(fr_vlog1p(x));
    case OP_EXPM1: MAP(fr_vexpm1(x));
    case OP_SIN: MAP(fr_vsin(x));
    case OP_COS: MAP(fr_vcos(x));
    case OP_FLOOR: MAP(fr_vfloor(x));
    case OP_POW: MAP(fr_vpow(x, y));
    case OP_ROTATE_PAIRS: MAP(fr_vswap(x, 1) * alternating);
    default: MAP(x);
    }
}

FR_INLINE fr_vf term(fr_vf x, float offset, bool squares) { return squares ? x * x : x - offset; }

/* A sum that overflows float32 is made again. */
static double wide_sum(lines from, int64_t row, int64_t width, float offset, bool squares) {
    double sum = 0;
    for (int64_t d = 0; d < width; d++) {
        const double x = from.data[row * from.pitch + (from.uniform ? 0 : d)];
        sum += squares ? x * x : x - offset;
    }
    return sum;
}

/* Of x - offset, or of x * x. In chunks, each with several sums, so that neither the error nor the latency
 * grows with the row. */
FR_INLINE double sum_row(lines from, int64_t row, int64_t width, float offset, bool squares) {
    enum { SUMS = 4, CHUNK = 64 * SUMS * FR_LANES };
    double total = 0;
    for (int64_t d = 0; d < width;) {
        const int64_t end = fr_min(d + CHUNK, width);
        fr_vf sums[SUMS] = {{0}};
        for (; d + SUMS * FR_LANES <= end; d += SUMS * FR_LANES) {
            FR_UNROLL
            for (int i = 0; i < SUMS; i++)
                sums[i] += term(load(from, row, d + i * FR_LANES), offset, squares);
        }
        for (; d < end; d += FR_LANES)
            sums[0] += fr_vkeep(term(load(from, row, d), offset, squares), end - d, 0);
        total += fr_vsum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return isfinite(total) ? total : wide_sum(from, row, width, offset, squares);
}

static float largest_in_row(lines from, int64_t row, int64_t width) {
    fr_vf largest = fr_vsplat(-INFINITY);
    for (int64_t d = 0; d < width; d += FR_LANES)
        largest = maximum(largest, fr_vkeep(load(from, row, d), width - d, -INFINITY));
    return fr_vany(fr_visnan(largest)) ? NAN : fr_vlargest(largest);
}

static void reduce(operation op, const step *s) {
    const double divisor = op == OP_SUM ? 1 : (double)s->width;
    for (int64_t row = 0; row < s->count; row++) {
        const double value = op == OP_AMAX          ? largest_in_row(s->a, row, s->width)
                             : op == OP_MEAN_SQUARE ? sum_row(s->a, row, s->width, 0, true) / divisor
                                                    : sum_row(s->a, row, s->width, 0, false) / divisor;
        fr_vstore(s->out + row * s->pitch, fr_vsplat((float)value));
    }
}

/* A mean's rounding can exceed the row's spread, so the mean of what it leaves is subtracted too. */
static void centre(const step *given) {
    const step s = *given;
    if (s.a.uniform) {
        map(OP_SUB, given);
        return;
    }
    const lines from = {s.a.data, s.a.pitch, false};
    for (int64_t row = 0; row < s.count; row++) {
        const float mean = (float)(sum_row(from, row, s.width, 0, false) / (double)s.width),
                    rest = (float)(sum_row(from, row, s.width, mean, false) / (double)s.width);
        for (int64_t d = 0; d < s.width; d += FR_LANES)
            fr_vstore(s.out + row * s.pitch + d, load(from, row, d) - mean - rest);
    }
}

static void rotate_half(const step *s) {
    const int64_t half = s->width / 2, moves = !s->a.uniform;
    for (int64_t row = 0; row < s->count; row++) {
        const float *from = s->a.data + row * s->a.pitch;
        float *to = s->out + row * s->pitch;
        if (s->width % FR_LANES) fr_vstore(to + s->width / FR_LANES * FR_LANES, fr_vsplat(0));
        for (int64_t d = 0, left = half; left > 0; d += FR_LANES, left -= FR_LANES) {
            fr_vstore_some(to, d, FR_FLOAT32, left,
                           -fr_vload_some(from, (half + d) * moves, FR_FLOAT32, left));
            fr_vstore_some(to, half + d, FR_FLOAT32, left, fr_vload_some(from, d * moves, FR_FLOAT32, left));
        }
    }
}

lines run_formula(const bytecode *f, const lines *inputs, int64_t count, int64_t width, float *work,
                  float *out, int64_t out_pitch) {
    const int64_t padded = fr_round_up(width, FR_LANES);
    lines values[MOST_INSTRUCTIONS];
    for (int i = 0; i <= f->result; i++) {
        const instruction *in = &f->code[i];
        float *slot = work + in->slot * count * padded;
        if (in->operation == OP_INPUT) {
            values[i] = inputs[in->operands[0]];
            continue;
        }
        if (in->operation == OP_NUMBER) {
            fr_vstore(slot, fr_vsplat(in->number));
            values[i] = (lines){slot, 0, true};
            continue;
        }
        const int last = in->operand_count - 1;
        step s = {values[in->operands[0]],
                  values[in->operands[last > 0]],
                  values[in->operands[last]],
                  slot,
                  0,
                  1,
                  width};
        const bool reduces = in->operation >= OP_SUM && in->operation <= OP_AMAX;
        const bool uniform = reduces || (in->operation < OP_SUM && s.a.uniform && s.b.uniform && s.c.uniform);
        if (s.a.pitch || s.b.pitch || s.c.pitch) s.count = count, s.pitch = uniform ? FR_LANES : padded;
        if (uniform && !reduces) s.width = 1;
        if (out && i == f->result && !uniform) s.out = out, s.count = count, s.pitch = out_pitch;
        if (reduces)
            reduce(in->operation, &s);
        else if (in->operation == OP_CENTRE)
            centre(&s);
        else if (in->operation == OP_ROTATE_HALF)
            rotate_half(&s);
        else
            map(in->operation, &s);
        values[i] = (lines){s.out, s.pitch, uniform};
    }
    const lines result = values[f->result];
    if (!out || result.data == out) return result;
    map(OP_INPUT, &(step){result, result, result, out, out_pitch, count, width});
    return (lines){out, out_pitch, false};
}
