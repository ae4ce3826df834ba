/* Functions of the order of a row's elements, as sparse attention uses them to choose its keys. */
#include "ferrule.h"

#include <ferrule/half.h>
#include <math.h>
#include <string.h>

enum { ELEMENTS_PER_THREAD = 4096 };

static const void *row_of(const fr_tensor *x, int64_t row) {
    return fr_at(x, fr_offset(x, x->rank - 1, row));
}

static void scan_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_cumulative_max_args *a = data;
    for (int64_t row = begin; row < end; row++) {
        const int64_t *x = row_of(&a->x, row);
        int64_t *values = fr_at(&a->values, row * a->N), *indices = fr_at(&a->indices, row * a->N), best = 0;
        for (int64_t i = 0; i < a->N; i++) {
            best = x[i] >= x[best] ? i : best;
            values[i] = x[best], indices[i] = best;
        }
    }
}

fr_status cumulative_max_cpu(fr_context *ctx, const ferrule_cumulative_max_args *a) {
    if (a->N > 0)
        fr_parallel_for(ctx, fr_product(a->ellipsis), ELEMENTS_PER_THREAD / a->N, scan_rows, (void *)a);
    return FR_OK;
}

static void search(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_search_sorted_args *a = data;
    for (int64_t i = begin; i < end; i++) {
        const int64_t *row = a->N ? row_of(&a->rows, i / a->K) : NULL,
                      value = ((const int64_t *)a->values.data)[i];
        int64_t low = 0, high = a->N;
        while (low < high) {
            const int64_t middle = low + (high - low) / 2;
            if (row[middle] < value || (a->right && row[middle] == value))
                low = middle + 1;
            else
                high = middle;
        }
        ((int64_t *)a->out.data)[i] = low;
    }
}

fr_status search_sorted_cpu(fr_context *ctx, const ferrule_search_sorted_args *a) {
    fr_parallel_for(ctx, fr_numel(&a->out), ELEMENTS_PER_THREAD, search, (void *)a);
    return FR_OK;
}

/* Introselect, introsort and heapsort. Their pivots and thresholds decide the order of ties, so they are
 * those that PyTorch gets from the C++ library on Linux. */
typedef struct item {
    float value;
    int64_t index;
} item;

static bool outranks(item a, item b) { return a.value > b.value || (isnan(a.value) && !isnan(b.value)); }

static void swap(item *a, item *b) {
    const item old = *a;
    *a = *b, *b = old;
}

/* The heap has its lowest rank on top. The hole sinks to a leaf, and the item rises from there. */
static void fill_hole(item *heap, int64_t count, int64_t top, item added) {
    int64_t hole = top;
    for (int64_t child; (child = 2 * hole + 1) < count; hole = child) {
        child += child + 1 < count && !outranks(heap[child + 1], heap[child]);
        heap[hole] = heap[child];
    }
    for (; hole > top && outranks(heap[(hole - 1) / 2], added); hole = (hole - 1) / 2)
        heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = added;
}

static void replace_top(item *heap, int64_t count, item *with) {
    const item added = *with;
    *with = *heap;
    fill_hole(heap, count, 0, added);
}

static void heap_of_best(item *x, int64_t kept, int64_t count) {
    for (int64_t top = kept / 2 - 1; top >= 0; top--) fill_hole(x, kept, top, x[top]);
    for (int64_t i = kept; i < count; i++)
        if (outranks(x[i], *x)) replace_top(x, kept, x + i);
}

static void sort_best(item *x, int64_t kept, int64_t count) {
    heap_of_best(x, kept, count);
    while (--kept > 0) replace_top(x, kept, x + kept);
}

static void insert_each(item *x, int64_t count) {
    for (int64_t i = 1; i < count; i++)
        for (int64_t at = i; at > 0 && outranks(x[at], x[at - 1]); at--) swap(x + at, x + at - 1);
}

/* Around the median of three. Gives where the lower ranks start. */
static int64_t partition(item *x, int64_t count) {
    item *a = x + 1, *b = x + count / 2, *c = x + count - 1;
    if (outranks(*a, *b))
        swap(x, outranks(*b, *c) ? b : outranks(*a, *c) ? c : a);
    else
        swap(x, outranks(*a, *c) ? a : outranks(*b, *c) ? c : b);
    for (int64_t low = 1, high = count - 1;; low++, high--) {
        while (outranks(x[low], *x)) low++;
        while (outranks(*x, x[high])) high--;
        if (low >= high) return low;
        swap(x + low, x + high);
    }
}

static int most_partitions(int64_t count) {
    int depth = 0;
    for (; count > 1; count /= 2) depth += 2;
    return depth;
}

static void sort(item *x, int64_t count, int depth) {
    for (int64_t cut; count > 16; count = cut) {
        if (depth-- == 0) {
            sort_best(x, count, count);
            return;
        }
        cut = partition(x, count);
        sort(x + cut, count - cut, depth);
    }
    insert_each(x, count);
}

static void put_in_its_place(item *x, int64_t count, int64_t place) {
    for (int depth = most_partitions(count); count > 3; depth--) {
        if (depth == 0) {
            heap_of_best(x, place + 1, count);
            swap(x, x + place);
            return;
        }
        const int64_t cut = partition(x, count);
        if (cut <= place)
            x += cut, count -= cut, place -= cut;
        else
            count = cut;
    }
    insert_each(x, count);
}

typedef struct selecting {
    const ferrule_select_largest_args *a;
    item *items; /* a row of them for each worker */
} selecting;

static void select_rows(void *data, int64_t begin, int64_t end, int worker) {
    const selecting *job = data;
    const ferrule_select_largest_args *a = job->a;
    const int64_t size = fr_dtype_size(a->T);
    item *items = job->items + worker * a->N;
    for (int64_t row = begin; row < end; row++) {
        const char *x = row_of(&a->x, row);
        for (int64_t i = 0; i < a->N; i++) items[i] = (item){fr_load_float(x, i, a->T), i};
        if (a->k <= a->N / 64) {
            sort_best(items, a->k, a->N);
        } else {
            put_in_its_place(items, a->N, a->k - 1);
            sort(items, a->k - 1, most_partitions(a->k - 1));
        }
        for (int64_t i = 0; i < a->k; i++) {
            ((int64_t *)a->indices.data)[row * a->k + i] = items[i].index;
            memcpy(fr_at(&a->values, row * a->k + i), x + items[i].index * size, (size_t)size);
        }
    }
}

fr_status select_largest_cpu(fr_context *ctx, const ferrule_select_largest_args *a) {
    if (fr_numel(&a->indices) == 0) return FR_OK;
    selecting job = {a, fr_scratch(ctx, a->N, fr_threads(ctx) * (int64_t)sizeof(item))};
    if (!job.items) return FR_ERROR;
    fr_parallel_for(ctx, fr_product(a->ellipsis), ELEMENTS_PER_THREAD / a->N, select_rows, &job);
    return FR_OK;
}
