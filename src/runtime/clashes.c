/* Finds the operands that share memory with a written one. A list may hold thousands, so they are sorted by
 * address, and only those whose ranges meet are compared. */
#include "frame.h"
#include "geometry.h"

#include <stdlib.h>

enum { FEW = 16 };

typedef struct range {
    uintptr_t begin, end;
    operand *owner;
    int64_t next_written;
} range;

static range range_of(operand *o) {
    const uintptr_t begin = (uintptr_t)o->given->data;
    return (range){begin, begin + (uintptr_t)fr_max(span_bytes(o->given), 0), o, 0};
}

static void compare(operand *a, operand *b) {
    const bool harms_a = is_written(b) && !a->clash, harms_b = is_written(a) && !b->clash;
    if (!(harms_a || harms_b) || !overlap(a->given, b->given)) return;
    if (harms_a) a->clash = b;
    if (harms_b) b->clash = a;
}

static int by_address(const void *a, const void *b) {
    const range *x = a, *y = b;
    return x->begin != y->begin ? (x->begin > y->begin) - (x->begin < y->begin)
                                : (x->owner > y->owner) - (x->owner < y->owner);
}

/* Stops at two written operands that clash, since the call will be refused. */
static void sweep(range *sorted, int64_t count) {
    for (int64_t i = count - 1, next = count; i >= 0; i--) {
        sorted[i].next_written = next;
        if (is_written(sorted[i].owner)) next = i;
    }
    for (const range *r = sorted; r < sorted + count; r++) {
        const bool written = is_written(r->owner);
        for (int64_t j = written ? r - sorted + 1 : r->next_written;
             j < count && sorted[j].begin < r->end && !r->owner->clash;
             j = written ? j + 1 : sorted[j].next_written)
            compare(r->owner, sorted[j].owner);
        if (written && r->owner->clash) return;
    }
}

static int64_t step_bytes(const fr_tensor *t, int dim) {
    return t->sizes[dim] > 1 ? t->strides[dim] * fr_dtype_size(t->dtype) : 0;
}

/* The columns of a matrix all have nearly its whole range. Taken modulo its row, their ranges are apart. */
static void fold(range *ranges, int64_t count) {
    int64_t period = 0;
    for (const range *r = ranges; r < ranges + count; r++) {
        int64_t longest = 0;
        for (int d = 0; d < r->owner->given->rank; d++)
            longest = fr_max(longest, step_bytes(r->owner->given, d));
        period = common_divisor(period, longest);
    }
    if (period == 0) return;
    const uintptr_t origin = ranges->begin;
    bool wraps = false;
    for (range *r = ranges; r < ranges + count; r++) {
        const fr_tensor *t = r->owner->given;
        r->begin = (r->begin - origin) % (uintptr_t)period;
        r->end = r->begin + (uintptr_t)fr_dtype_size(t->dtype);
        for (int d = 0; d < t->rank; d++)
            if (step_bytes(t, d) % period) r->end += (uintptr_t)(step_bytes(t, d) * (t->sizes[d] - 1));
        wraps |= r->end > (uintptr_t)period;
    }
    for (range *r = ranges; wraps && r < ranges + count; r++) *r = range_of(r->owner);
    qsort(ranges, (size_t)count, sizeof *ranges, by_address);
}

fr_status find_clashes(frame *f) {
    operand *const end = f->operands + f->operand_count;
    if (f->operand_count <= FEW) {
        for (operand *a = f->operands; a < end; a++)
            for (operand *b = f->operands; is_written(a) && b < end; b++)
                if (b > a || !is_written(b)) compare(a, b);
        return FR_OK;
    }
    range *ranges = take(&f->context, f->operand_count, sizeof *ranges);
    if (!ranges) return FR_ERROR;
    int64_t count = 0;
    for (operand *o = f->operands; o < end; o++)
        if (fr_numel(o->given)) ranges[count++] = range_of(o);
    qsort(ranges, (size_t)count, sizeof *ranges, by_address);
    for (int64_t first = 0, last; first < count; first = last) {
        uintptr_t reach = ranges[first].end;
        for (last = first + 1; last < count && ranges[last].begin < reach; last++)
            if (ranges[last].end > reach) reach = ranges[last].end;
        if (last - first > FEW) fold(ranges + first, last - first);
        sweep(ranges + first, last - first);
    }
    return FR_OK;
}
