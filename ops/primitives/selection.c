#include "selection.h"

#include <inttypes.h>

/* One entry of `indices` that is not None. A mask has become the list of its offsets in x. */
typedef struct picker {
    fr_tensor positions;
    int64_t size, stride; /* of the dimension that it indexes; 0 and 1 for a mask, which needs no wrapping */
    int64_t mask_count;
    int entry, dim;
    bool wraps;
} picker;

typedef struct analysis {
    picker pickers[FR_MAX_RANK];
    int count, rank; /* of the pickers, and of their broadcast shape */
    int64_t sizes[FR_MAX_RANK];
    bool indexed[FR_MAX_RANK];
} analysis;

static fr_status read_mask(fr_context *ctx, const fr_tensor *x, const fr_tensor *mask, picker *p) {
    axes rows = {.count = 0};
    for (int d = 0; d < mask->rank; d++) {
        if (mask->sizes[d] != x->sizes[p->dim + d])
            return fr_fail(ctx,
                           "the mask indices[%d] must have size %" PRId64
                           " in its dimension %d, as x has in dimension %d; got %" PRId64,
                           p->entry, x->sizes[p->dim + d], d, p->dim + d, mask->sizes[d]);
        append_axis(&rows, (axis){.size = mask->sizes[d], .to = x->strides[p->dim + d]});
    }
    const uint8_t *flags = mask->data;
    int64_t total = fr_numel(mask), count = 0;
    for (int64_t i = 0; i < total; i++) count += flags[i] != 0;
    /* One spare, so that each offset can be written before its flag is looked at. */
    int64_t *offsets = fr_scratch(ctx, count + 1, sizeof *offsets), *next = offsets;
    if (!offsets) return FR_ERROR;
    axis row = take_innermost(&rows);
    cursor place = {.to = 0};
    for (int64_t at = 0; at < total; at += row.size, advance(&place, &rows)) {
        for (int64_t i = 0, offset = place.to; i < row.size; i++, offset += row.to) {
            *next = offset;
            next += flags[at + i] != 0;
        }
    }
    p->mask_count = count;
    p->positions = (fr_tensor){.data = offsets, .dtype = FR_INT64, .rank = 1, .sizes = &p->mask_count};
    p->stride = 1;
    return FR_OK;
}

/* Branchless, so that it vectorises: a sign bit is set by a position that is negative, or out of range. */
static inline void scan_signs(const fr_tensor *positions, int64_t size, bool *negative, bool *outside) {
    uint64_t any = 0, beyond = 0, limit = (uint64_t)size;
    for (int64_t i = 0, count = fr_numel(positions); i < count; i++) {
        uint64_t position = (uint64_t)fr_index_at(positions, i);
        any |= position;
        beyond |= (position + limit) | (limit - 1 - position);
    }
    *negative = any >> 63;
    *outside = beyond >> 63;
}

static fr_status check_range(fr_context *ctx, picker *p) {
    bool outside;
    scan_signs(&p->positions, p->size, &p->wraps, &outside);
    for (int64_t i = 0; outside && i < fr_numel(&p->positions); i++) {
        int64_t position = fr_index_at(&p->positions, i);
        if (position < -p->size || position >= p->size)
            return fr_fail(ctx,
                           "indices[%d] must be in [%" PRId64 ", %" PRId64
                           ") for dimension %d of x; its element %" PRId64 " is %" PRId64,
                           p->entry, -p->size, p->size, p->dim, i, position);
    }
    return FR_OK;
}

static fr_status read_indices(fr_context *ctx, const ferrule_index_put__args *a, analysis *found) {
    for (int entry = 0, dim = 0; entry < a->indices.size; entry++) {
        const fr_tensor *index = &a->indices.data[entry];
        bool is_mask = index->dtype == FR_BOOL;
        int first = dim;
        dim += is_mask ? index->rank : 1;
        if (dim > a->x.rank)
            return fr_fail(
                ctx, "indices must cover at most the %d dimensions of x; up to indices[%d] they cover %d",
                a->x.rank, entry, dim);
        if (!fr_present(index)) continue;
        if (is_mask ? index->rank == 0 : index->dtype != FR_INT64 && index->dtype != FR_INT32)
            return fr_fail(
                ctx, "indices[%d] must be int64, int32, or a bool mask with dimensions; got %s of rank %d",
                entry, fr_dtype_name(index->dtype), index->rank);
        for (int d = first; d < dim; d++) found->indexed[d] = true;
        picker *p = &found->pickers[found->count++];
        *p = (picker){.entry = entry, .dim = first};
        if (is_mask) {
            FR_TRY(read_mask(ctx, &a->x, index, p));
            continue;
        }
        p->positions = *index;
        p->size = a->x.sizes[first];
        p->stride = a->x.strides[first];
        p->wraps = true;
        if (!a->unsafe) FR_TRY(check_range(ctx, p));
    }
    return FR_OK;
}

static fr_status broadcast_indices(fr_context *ctx, analysis *found, int64_t *count) {
    for (int i = 0; i < found->count; i++)
        found->rank = (int)fr_max(found->rank, found->pickers[i].positions.rank);
    for (int d = 0; d < found->rank; d++) found->sizes[d] = 1;
    for (int i = 0; i < found->count; i++) {
        const fr_tensor *positions = &found->pickers[i].positions;
        for (int d = 0; d < positions->rank; d++) {
            int64_t *size = &found->sizes[found->rank - positions->rank + d], own = positions->sizes[d];
            if (own != 1 && *size != 1 && own != *size)
                return fr_fail(ctx,
                               "indices[%d] must broadcast with the indices before it; it has size %" PRId64
                               " where they have %" PRId64,
                               found->pickers[i].entry, own, *size);
            if (own != 1) *size = own;
        }
    }
    *count = 1;
    for (int d = 0; d < found->rank; d++)
        if (__builtin_mul_overflow(*count, found->sizes[d], count))
            return fr_fail(ctx, "indices are too large once broadcast");
    return FR_OK;
}

/* As in NumPy, the indices' shape replaces the indexed dimensions if those are adjacent, else it comes first.
 */
static int place_of_picks(const analysis *found, int rank) {
    int first = 0, runs = 0;
    for (int d = rank - 1; d >= 0; d--) {
        if (!found->indexed[d]) continue;
        first = d;
        runs += d == 0 || !found->indexed[d - 1];
    }
    return runs == 1 ? first : 0;
}

/* Sets each `from` of the dimensions of x[indices]. */
static fr_status broadcast_values(fr_context *ctx, const fr_tensor *values, axis *dims, int rank) {
    for (int d = 0; d < values->rank; d++) {
        int own = d + rank - values->rank;
        if (values->sizes[d] == 1) continue;
        if (own < 0)
            return fr_fail(ctx, "values must broadcast to x[indices], which has rank %d; got rank %d", rank,
                           values->rank);
        if (values->sizes[d] != dims[own].size)
            return fr_fail(ctx,
                           "values must broadcast to x[indices], which has size %" PRId64
                           " in dimension %d; got %" PRId64,
                           dims[own].size, own, values->sizes[d]);
        dims[own].from = values->strides[d];
    }
    return FR_OK;
}

static void add_offsets(const analysis *found, const picker *p, bool is_first, int64_t *restrict targets,
                        int64_t count) {
    int64_t strides[FR_MAX_RANK] = {0}, step = 1, size = p->size, stride = p->stride;
    for (int d = p->positions.rank - 1; d >= 0; step *= p->positions.sizes[d--])
        if (p->positions.sizes[d] != 1) strides[found->rank - p->positions.rank + d] = step;
    axes rows = {.count = 0};
    for (int d = 0; d < found->rank; d++)
        append_axis(&rows, (axis){.size = found->sizes[d], .from = strides[d]});
    axis row = take_innermost(&rows);
    cursor place = {.from = 0};
    for (int64_t at = 0; at < count; at += row.size, advance(&place, &rows)) {
        for (int64_t i = 0; i < row.size; i++) {
            int64_t position = fr_index_at(&p->positions, place.from + i * row.from);
            targets[at + i] =
                (is_first ? 0 : targets[at + i]) + (position + (position < 0 ? size : 0)) * stride;
        }
    }
}

static fr_status list_targets(fr_context *ctx, const analysis *found, selection *chosen) {
    const picker *first = &found->pickers[0];
    if (found->count == 1 && first->positions.dtype == FR_INT64 && !first->wraps) {
        chosen->targets = first->positions.data;
        chosen->scale = first->stride;
        return FR_OK;
    }
    int64_t *targets = fr_scratch(ctx, chosen->count, sizeof *targets);
    if (!targets) return FR_ERROR;
    targets[0] = 0; /* with no index, x is the one slice */
    for (int i = 0; i < found->count; i++)
        add_offsets(found, &found->pickers[i], i == 0, targets, chosen->count);
    chosen->targets = targets;
    chosen->scale = 1;
    return FR_OK;
}

static fr_status list_sources(fr_context *ctx, const axis *dims, int rank, selection *chosen) {
    axes picks = {.count = 0};
    for (int d = 0; d < rank; d++) append_axis(&picks, dims[d]);
    if (picks.count <= 1) {
        chosen->source_step = take_innermost(&picks).from;
        return FR_OK;
    }
    int64_t *sources = fr_scratch(ctx, chosen->count, sizeof *sources);
    if (!sources) return FR_ERROR;
    cursor place = {.from = 0};
    for (int64_t k = 0; k < chosen->count; k++, advance(&place, &picks)) sources[k] = place.from;
    chosen->sources = sources;
    return FR_OK;
}

fr_status select_slices(fr_context *ctx, const ferrule_index_put__args *a, selection *chosen) {
    const fr_tensor *x = &a->x;
    analysis found = {.count = 0};
    *chosen = (selection){.finest_indexed_stride = INT64_MAX};
    FR_TRY(read_indices(ctx, a, &found));
    FR_TRY(broadcast_indices(ctx, &found, &chosen->count));

    axis dims[2 * FR_MAX_RANK] = {{0}}, whole[FR_MAX_RANK];
    int picks_at = place_of_picks(&found, x->rank), kept = 0;
    for (int d = 0; d < found.rank; d++) dims[picks_at + d].size = found.sizes[d];
    for (int d = 0; d < x->rank; d++) {
        if (!found.indexed[d]) {
            dims[kept < picks_at ? kept : kept + found.rank] =
                (axis){.size = x->sizes[d], .to = x->strides[d]};
            kept++;
        } else if (x->sizes[d] > 1) {
            chosen->finest_indexed_stride = fr_min(chosen->finest_indexed_stride, x->strides[d]);
        }
    }
    FR_TRY(broadcast_values(ctx, &a->values, dims, kept + found.rank));
    if (fr_numel(x) == 0) chosen->count = 0;
    if (chosen->count == 0) return FR_OK;

    for (int d = 0; d < kept; d++) whole[d] = dims[d < picks_at ? d : d + found.rank];
    chosen->slice = in_memory_order(whole, kept);
    FR_TRY(list_targets(ctx, &found, chosen));
    return list_sources(ctx, dims + picks_at, found.rank, chosen);
}
