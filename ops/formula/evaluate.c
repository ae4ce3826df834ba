/* Runs a formula over tensors of any strides, a block of rows at a time. */
#include "ferrule.h"

#include "../common/floats.h"
#include "../common/work.h"
#include "formula.h"

enum { BLOCK = 1024 /* floats */, TERMS_PER_WORKER = 1 << 16, MOST_OPERANDS = MOST_FORMULA_INPUTS + 1 };

/* The operands are the inputs and then `out`. Their last two dimensions are a block's rows and columns. */
typedef struct plan {
    const fr_tensor *tensors[MOST_OPERANDS];
    int inputs, rank, workers;
    bool one_column; /* of the result is kept */
    int64_t block_rows, block_columns, block_size, down, across, blocks;
    struct dimension {
        int64_t size, strides[MOST_OPERANDS];
    } * dims;
    bytecode f;
} plan;

typedef struct job {
    const plan *plan;
    float *scratch;
} job;

static bool is_float(fr_dtype dtype) {
    return dtype == FR_FLOAT32 || dtype == FR_BFLOAT16 || dtype == FR_FLOAT16;
}

static bool is_readable(fr_dtype dtype) {
    return dtype <= FR_INT64 || is_float(dtype) || dtype == FR_FLOAT64;
}

static float load_one(const void *data, int64_t index, fr_dtype dtype) {
    switch (dtype) {
    case FR_BOOL: return ((const uint8_t *)data)[index] ? 1.0f : 0.0f;
    case FR_UINT8: return ((const uint8_t *)data)[index];
    case FR_INT8: return ((const int8_t *)data)[index];
    case FR_INT16: return ((const int16_t *)data)[index];
    case FR_INT32: return (float)((const int32_t *)data)[index];
    case FR_INT64: return (float)((const int64_t *)data)[index];
    case FR_FLOAT64: return (float)((const double *)data)[index];
    default: return fr_load_float(data, index, dtype);
    }
}

typedef struct patch {
    char *data;
    fr_dtype dtype;
    int64_t rows, columns, down, across; /* the last two are strides */
} patch;

static bool is_in_place(patch p) {
    return p.dtype == FR_FLOAT32 && p.across == 1 && p.columns % FR_LANES == 0;
}

static lines read_patch(patch p, float *buffer) {
    if (is_in_place(p)) return (lines){(const float *)p.data, p.down, false};
    const int64_t pitch = p.across ? fr_round_up(p.columns, FR_LANES) : FR_LANES;
    for (int64_t row = 0; row < (p.down ? p.rows : 1); row++) {
        const char *from = p.data + row * p.down * fr_dtype_size(p.dtype);
        float *to = buffer + row * pitch;
        if (p.across == 0) {
            fr_vstore(to, fr_vsplat(load_one(from, 0, p.dtype)));
        } else if (p.across == 1 && is_float(p.dtype)) {
            widen_row(from, p.dtype, p.columns, to);
        } else {
            fr_vstore(to + pitch - FR_LANES, fr_vsplat(0));
            for (int64_t d = 0; d < p.columns; d++) to[d] = load_one(from, d * p.across, p.dtype);
        }
    }
    return (lines){buffer, p.down ? pitch : 0, p.across == 0};
}

static void write_patch(patch p, lines result) {
    for (int64_t row = 0; row < p.rows; row++) {
        const float *from = result.data + row * result.pitch;
        char *to = p.data + row * p.down * fr_dtype_size(p.dtype);
        if (p.across == 1 && p.dtype != FR_BOOL && !result.uniform)
            narrow_row(from, p.columns, 1, to, p.dtype);
        else if (p.dtype == FR_BOOL)
            for (int64_t d = 0; d < p.columns; d++) to[d * p.across] = (char)(from[d * !result.uniform] != 0);
        else
            for (int64_t d = 0; d < p.columns; d++)
                fr_store_float(to, d * p.across, p.dtype, from[d * !result.uniform]);
    }
}

static void evaluate_blocks(void *data, int64_t begin, int64_t end, int worker) {
    const plan *j = ((const job *)data)->plan;
    const int outer = j->rank - 2;
    const struct dimension *rows = &j->dims[outer], *columns = rows + 1;
    float *buffers = ((const job *)data)->scratch + worker * (j->inputs + j->f.slots) * j->block_size;
    for (int64_t block = begin; block < end; block++) {
        int64_t at[FR_MAX_RANK + 2], rest = block / j->across / j->down;
        at[outer] = block / j->across % j->down * j->block_rows;
        at[outer + 1] = block % j->across * j->block_columns;
        for (int d = outer - 1; d >= 0; d--) at[d] = rest % j->dims[d].size, rest /= j->dims[d].size;
        patch p = {.rows = fr_min(j->block_rows, rows->size - at[outer]),
                   .columns = fr_min(j->block_columns, columns->size - at[outer + 1])};
        lines inputs[MOST_FORMULA_INPUTS];
        for (int i = 0; i <= j->inputs; i++) {
            int64_t offset = 0;
            for (int d = 0; d < j->rank; d++) offset += at[d] * j->dims[d].strides[i];
            p.data = fr_at(j->tensors[i], offset), p.dtype = j->tensors[i]->dtype;
            p.down = rows->strides[i], p.across = columns->strides[i];
            if (i < j->inputs) inputs[i] = read_patch(p, buffers + i * j->block_size);
        }
        float *direct = is_in_place(p) && !j->one_column ? (float *)p.data : NULL;
        const lines result = run_formula(&j->f, inputs, p.rows, p.columns,
                                         buffers + j->inputs * j->block_size, direct, p.down);
        if (j->one_column) p.columns = 1;
        if (!direct) write_patch(p, result);
    }
}

static void add_dimension(plan *j, int64_t size, int from, bool may_merge) {
    bool merges = may_merge && j->rank > 0;
    for (int i = 0; merges && i <= j->inputs; i++)
        merges = j->dims[j->rank - 1].strides[i] == size * j->tensors[i]->strides[from];
    j->rank += !merges;
    struct dimension *last = &j->dims[j->rank - 1];
    last->size = merges ? last->size * size : size;
    for (int i = 0; i <= j->inputs; i++) last->strides[i] = size > 1 ? j->tensors[i]->strides[from] : 0;
}

/* In the order of out's memory, and merged where every operand allows it. */
static void arrange_dimensions(plan *j, const fr_tensor *out, int64_t width) {
    const int last = out->rank - 1;
    int order[FR_MAX_RANK], count = 0;
    for (int d = 0; d < last; d++) {
        if (out->sizes[d] == 1) continue;
        int at = count++;
        for (; at > 0 && out->strides[order[at - 1]] < out->strides[d]; at--) order[at] = order[at - 1];
        order[at] = d;
    }
    j->rank = 0;
    add_dimension(j, 1, last, false);
    for (int i = 0; i < count; i++) add_dimension(j, out->sizes[order[i]], order[i], i > 0);
    add_dimension(j, width, last, count > 0 && width > 1 && !j->f.reads_rows && !j->one_column);
}

static void cut_into_blocks(fr_context *ctx, plan *j) {
    const int64_t rows = j->dims[j->rank - 2].size, columns = j->dims[j->rank - 1].size;
    j->block_columns = j->f.reads_rows || j->one_column ? columns : fr_min(columns, BLOCK);
    const int64_t padded = fr_round_up(j->block_columns, FR_LANES);
    j->block_rows = fr_min(rows, fr_max(BLOCK / padded, 1));
    j->block_size = j->block_rows * padded;
    j->down = fr_ceil_div(rows, j->block_rows), j->across = fr_ceil_div(columns, j->block_columns);
    j->blocks = j->down * j->across;
    for (int d = 0; d < j->rank - 2; d++) j->blocks *= j->dims[d].size;
    j->workers = workers_for(ctx, (double)j->blocks * (double)j->block_size * j->f.count, TERMS_PER_WORKER);
}

fr_status plan_evaluate(fr_context *ctx, ferrule_evaluate__args *a) {
    plan *j = fr_scratch(ctx, 1, (int64_t)(sizeof *j + (size_t)(a->out.rank + 1) * sizeof *j->dims));
    if (!j) return FR_ERROR;
    a->planned = j;
    FR_TRY(parse_formula(ctx, "formula", a->formula, a->inputs.size, &j->f));
    if (j->f.rotates && a->Width % 2)
        return fr_fail(ctx, "formula rotates, so rows must have an even width, got %lld",
                       (long long)a->Width);
    j->inputs = (int)a->inputs.size;
    for (int i = 0; i < j->inputs; i++) {
        j->tensors[i] = &a->inputs.data[i];
        if (!is_readable(j->tensors[i]->dtype))
            return fr_fail(ctx, "inputs[%d] must have a usual float, integer or bool dtype, got %s", i,
                           fr_dtype_name(j->tensors[i]->dtype));
    }
    j->blocks = 0;
    if (fr_numel(&a->out) == 0) return FR_OK;
    j->tensors[j->inputs] = &a->out;
    j->one_column = a->has_width;
    j->dims = (struct dimension *)(j + 1);
    arrange_dimensions(j, &a->out, a->Width);
    cut_into_blocks(ctx, j);
    return FR_OK;
}

fr_status evaluate_cpu(fr_context *ctx, const ferrule_evaluate__args *a) {
    const plan *j = a->planned;
    if (j->blocks == 0) return FR_OK;
    job all = {
        j, fr_scratch(ctx, j->workers * (j->inputs + j->f.slots) * (int64_t)sizeof(float), j->block_size)};
    if (!all.scratch) return FR_ERROR;
    parallel_among(ctx, j->blocks, j->workers, evaluate_blocks, &all);
    return FR_OK;
}
