/* Whether strided tensors share a byte. That is whether sum(step[i] * x[i]) = target has a solution with
 * 0 <= x[i] <= most[i]. Largest steps first, the views that programs make leave a few candidates a level. */
#include "geometry.h"

#include <ferrule/host.h>

enum { MAX_TERMS = 2 * FR_MAX_RANK + 1, SEARCH_BUDGET = 1 << 20 };

typedef struct equation {
    int count;
    int64_t budget;
    struct term {
        int64_t step, most;
        int64_t reach, divisor; /* the largest sum of this and the later terms, and what divides every sum */
    } terms[MAX_TERMS + 1];
} equation;

static void add_term(equation *e, int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    int at = 0;
    while (at < e->count && e->terms[at].step > step) at++;
    if (at < e->count && e->terms[at].step == step) {
        e->terms[at].most += most;
        return;
    }
    for (int i = e->count++; i > at; i--) e->terms[i] = e->terms[i - 1];
    e->terms[at] = (struct term){.step = step, .most = most};
}

int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static bool search(equation *e, int at, int64_t target) {
    const struct term *term = &e->terms[at];
    if (target < 0 || target > term->reach) return false;
    if (at == e->count) return true;
    if (target % term->divisor != 0) return false;
    int64_t least = fr_ceil_div(fr_max(target - term[1].reach, 0), term->step);
    for (int64_t x = fr_min(term->most, target / term->step); x >= least; x--)
        if (--e->budget < 0 || search(e, at + 1, target - x * term->step)) return true;
    return false;
}

static bool solvable(equation *e, int64_t target) {
    e->budget = SEARCH_BUDGET;
    e->terms[e->count] = (struct term){0};
    for (int i = e->count - 1; i >= 0; i--) {
        struct term *term = &e->terms[i];
        term->reach = term[1].reach + term->step * term->most;
        term->divisor = common_divisor(term->step, term[1].divisor);
    }
    return search(e, 0, target);
}

bool overlaps_itself(const fr_tensor *t) {
    if (fr_is_contiguous(t)) return false;
    /* Two positions meet if their difference moves by nothing. Dimension `first` is its first nonzero. */
    for (int first = 0; first < t->rank; first++) {
        if (t->sizes[first] == 1) continue;
        equation e;
        e.count = 0;
        int64_t target = -t->strides[first];
        add_term(&e, t->strides[first], t->sizes[first] - 2);
        for (int d = first + 1; d < t->rank; d++) {
            add_term(&e, t->strides[d], 2 * (t->sizes[d] - 1));
            target += t->strides[d] * (t->sizes[d] - 1);
        }
        if (solvable(&e, target)) return true;
    }
    return false;
}

static void add_tensor(equation *e, const fr_tensor *t) {
    for (int d = 0; d < t->rank; d++)
        if (t->sizes[d] > 1) add_term(e, t->strides[d] * fr_dtype_size(t->dtype), t->sizes[d] - 1);
    add_term(e, 1, fr_dtype_size(t->dtype) - 1);
}

bool overlap(const fr_tensor *a, const fr_tensor *b) {
    if (a->device.type != b->device.type) return false;
    int64_t a_span = span_bytes(a), b_span = span_bytes(b);
    int64_t distance = (int64_t)((uintptr_t)b->data - (uintptr_t)a->data);
    if (a_span <= 0 || b_span <= 0 || distance >= a_span || distance <= -b_span) return false;
    /* A byte of a, counted forwards, is a byte of b, counted backwards from its last. */
    equation e;
    e.count = 0;
    add_tensor(&e, a);
    add_tensor(&e, b);
    return solvable(&e, distance + b_span - 1);
}

bool fr_shares_memory(const fr_tensor *a, const fr_tensor *b) {
    return b ? overlap(a, b) : overlaps_itself(a);
}
